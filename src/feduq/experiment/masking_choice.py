"""Deciding whether a job across real sites is masked, and saying what the coordinator sees if it is not."""

from dataclasses import replace
from pathlib import Path

from feduq.config.conflicts import needs_parts
from feduq.config.settings import Settings
from feduq.errors import warn
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.methods.registry import needs_parts_of_workers


def with_masks_chosen(settings: Settings, federation: Path | None, command: str, began: int) -> Settings:
    """Return the settings with `secure` on wherever real sites allow it.

    Elsewhere it stays unset, so that no config turns masks off unasked. `began` is the format of the job's checkpoint.
    """
    if federation is None or began < 4 or _obstacle(settings, federation, command):
        return settings
    return replace(settings, secure=True)


def warn_of_no_masks(settings: Settings, federation: Path, command: str) -> None:
    """Say why a job across real sites has no masks, and what the coordinator then sees."""
    seen = "its case mix, the distribution of each column, and its updates, from which rows can be rebuilt"
    seen = "the figures and scores of its test rows" if command == "evaluate" else seen
    seen = "its updates and counts, with the noise of epsilon" if settings.epsilon else seen
    why = _obstacle(settings, federation, command) or "it began without them"
    warn(f"This job has no masks, since {why}. The coordinator sees of each site {seen}.")


def _obstacle(settings: Settings, federation: Path, command: str) -> str | None:
    """Return why the job cannot be masked, or None."""
    from feduq.deploy.roster import Roster

    methods = {"compare": settings.methods or (), "evaluate": ()}.get(command, [settings.method])
    asked = [name for name in methods if name != "pooled" and needs_parts_of_workers(name)]  # real sites skip pooled
    if settings.secure is False:
        return "secure is off (if a config says so, delete that line)"
    if command == "validate" or asked:
        return f"{asked[0] if asked else command} needs each site's own part"
    if need := needs_parts(settings):
        return f"secure {need}"
    if len(Roster.keys_of_federation(federation)) < LEAST_WORKERS:
        return f"they need {LEAST_WORKERS} sites"
    return None

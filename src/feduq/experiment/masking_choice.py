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

    It is False only where the user turned the masks of real sites off, so no config turns them off unasked.
    `began` is the format of the job's checkpoint. One that began before format 4 goes on as it began.
    """
    if settings.secure or federation is None:
        return settings
    from feduq.deploy.roster import Roster

    asked = [*(settings.methods or ())] if command == "compare" else [settings.method] * (command != "evaluate")
    asked = [name for name in asked if name != "pooled" and needs_parts_of_workers(name)]
    if settings.secure is False:
        why = "secure is off. If a config says so, delete that line"
    elif began < 4:
        why = "the job began without them"
    elif command == "validate" or asked:
        why = f"{asked[0] if asked else command} needs each site's own part"
    elif need := needs_parts(settings):
        why = f"secure {need}"
    elif len(Roster.keys_of_federation(federation)) < LEAST_WORKERS:
        why = f"they need {LEAST_WORKERS} sites"
    else:
        return replace(settings, secure=True)
    seen = "its case mix, the distribution of each column, and its updates, from which rows can be rebuilt"
    seen = "the figures on its test rows, and their scores" if command == "evaluate" else seen
    seen = "its updates and counts, with the noise of epsilon" if settings.epsilon else seen
    warn(f"This job has no masks, since {why}. The coordinator sees of each site {seen}.")
    return settings

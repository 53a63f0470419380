"""Choosing what protects a job's rows: masks across real sites, and the settings of epsilon."""

from dataclasses import replace
from pathlib import Path

from feduq.config.conflicts import needs_parts
from feduq.config.settings import CLIP, DELTA, Settings
from feduq.errors import FeduqError, warn
from feduq.federation.summed_workers import LEAST_WORKERS
from feduq.methods.registry import needs_parts_of_workers
from feduq.privacy.accounting import load_opacus


def with_masks_chosen(settings: Settings, federation: Path | None, command: str) -> Settings:
    """Return the settings with `secure` on wherever real sites allow it, or else unset, so no config turns it off."""
    if federation is None or _obstacle(settings, federation, command):
        return settings
    return replace(settings, secure=True)


def warn_of_no_masks(settings: Settings, federation: Path, command: str) -> None:
    """Say why a job across real sites has no masks, and what the coordinator then sees."""
    seen = "its case mix, the distribution of each column, and its updates, from which rows can be rebuilt"
    seen = "the figures and scores of its test rows" if command == "evaluate" else seen
    seen = "its case mix and the distribution of each column" if command == "describe" else seen
    seen = "its updates and counts, with the noise of epsilon" if settings.epsilon else seen
    why = _obstacle(settings, federation, command) or "it began without them"
    warn(f"This job has no masks, since {why}. The coordinator sees of each site {seen}.")


def _obstacle(settings: Settings, federation: Path, command: str) -> str | None:
    """Return why the job cannot be masked, or None."""
    from feduq.deploy.roster import Roster

    methods = {"compare": settings.methods or (), "evaluate": (), "describe": ()}.get(command, [settings.method])
    asked = [name for name in methods if name != "pooled" and needs_parts_of_workers(name)]  # real sites skip pooled
    if settings.secure is False:
        return "secure is off (if a config says so, delete that line)"
    if command == "validate" or asked:
        return f"{asked[0] if asked else command} needs each site's own part"
    if need := needs_parts(settings):
        return f"secure {need}"
    if len(set(settings.sites or Roster.keys_of_federation(federation))) < LEAST_WORKERS:
        return f"they need {LEAST_WORKERS} sites"
    return None


def private_settings(settings: Settings, start: object, real: bool) -> Settings:
    """Return the settings with the defaults of a private job, and refuse what would break its guarantee."""
    if settings.epsilon or settings.clip:
        load_opacus()
    if not settings.epsilon:
        if settings.clip:
            warn("clip alone guarantees nothing: privacy also needs noise and a budget. Pass epsilon for those.")
        return settings
    if settings.class_weight:
        raise FeduqError("class_weight needs the classes' counts, which a run with epsilon does not send.")
    if real and settings.repeats > 1:
        raise FeduqError("Every repeat would spend epsilon again at the sites. Use one.")
    if settings.group:
        warn(f'epsilon protects one row. It does not protect all rows of one "{settings.group}" together.')
    if settings.window:
        apart = "window plus horizon" if settings.rows_ahead else "window"
        warn(f"epsilon protects one window. A row of the table lies in several of them, unless stride is {apart}.")
    if start is not None:
        warn("epsilon covers only this training. What the model to start from reveals, it goes on revealing.")
    return replace(settings, delta=settings.delta or DELTA, clip=settings.clip or CLIP)


def counts_classes(settings: Settings) -> bool:
    """Whether a simulation deals the rows by their labels, so that the workers' public sizes tell of them."""
    return bool(settings.partition and settings.partition != "iid")

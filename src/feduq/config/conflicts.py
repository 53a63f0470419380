"""Refusing settings that are each valid, but do not go together."""

from typing import TYPE_CHECKING

from feduq.errors import FeduqError

if TYPE_CHECKING:
    from feduq.config.settings import Settings

_HINTS = {"backbone": "One for English text is sentence-transformers/all-MiniLM-L6-v2.", "window": "Set both."}
_EVERY_SITE = "two sums over different workers would give away their difference"


def check_together(settings: "Settings", whole: bool) -> None:
    """Refuse settings that conflict. If they are the `whole` of a job's, also refuse one that lacks another."""
    if settings.secure and (need := needs_parts(settings)):
        raise FeduqError(f"secure {need}. Leave that out, or pass --no-secure.")
    if settings.sync_threshold is not None and (settings.aggregator != "mean" or settings.participation < 1):
        raise FeduqError("sync_threshold chooses whom to average, so it needs the aggregator mean and participation 1.")
    if settings.sync_threshold is not None and (
        settings.server_optimizer not in (None, "sgd") or settings.server_lr not in (None, 1)
    ):
        raise FeduqError("sync_threshold skips averaging, so it needs the server_optimizer sgd at a server_lr of 1.")
    if promised := [name for name in ("subgroups", "max_error", "sensitivity") if getattr(settings, name)]:
        if settings.epsilon:
            raise FeduqError(
                f"{promised[0]} does not work with epsilon: it needs sums that a private run does not send."
            )
        if settings.calibration_share == 0:
            raise FeduqError(f"{promised[0]} is set from held-out rows, so calibration_share must be above 0.")
    for name, needed in (("text", "backbone"), ("lora", "backbone"), ("stride", "window")):
        if whole and getattr(settings, name) and not getattr(settings, needed):
            raise FeduqError(f"{name} needs {needed}. {_HINTS[needed]}")
    if settings.text and settings.text.casefold() in map(str.casefold, settings.ignore):
        raise FeduqError(f'text and ignore both name "{settings.text}". Leave one of them out.')
    if settings.window and (settings.backbone or settings.numbers == "bins"):
        raise FeduqError("window gives a network standardised columns over time, and so takes no backbone or bins.")
    if settings.lora and (settings.epsilon or settings.clip):
        raise FeduqError("lora cannot clip each row's gradient. With epsilon or clip, leave the backbone frozen.")
    _check_unit(settings)
    _check_horizon_and_event(settings, whole)
    if settings.delta and not settings.epsilon:
        raise FeduqError("delta is half of a budget. Pass epsilon too.")


def _check_horizon_and_event(settings: "Settings", whole: bool) -> None:
    if not settings.event:
        if whole and settings.horizon and not (settings.window and settings.horizon % 1 == 0):
            raise FeduqError("horizon is a whole number of rows with window, or a time with event. Set one of those.")
        return
    for name in ("epsilon", "ood_classes", "target_scale"):
        if getattr(settings, name):
            raise FeduqError(f"Survival does not work with {name}. Leave that out.")
    for name in ("target", "group", "worker_column", "time"):
        if settings.event.casefold() == (getattr(settings, name) or "").casefold():
            raise FeduqError(f'event and {name} both name "{settings.event}". Each needs a column of its own.')


def _check_unit(settings: "Settings") -> None:
    if settings.epsilon and (settings.time or settings.holdout_by in ("time", "worker")):
        named = "time" if settings.time else "holdout_by"
        raise FeduqError(f"With epsilon, rows are held out at random and in secret. Leave {named} out.")
    if settings.holdout_by == "row" and settings.group:
        raise FeduqError("holdout_by is row, but no split parts a group. Leave one of them out.")
    for name in ("target", "group", "worker_column", "text", "ignore", "categorical") if settings.time else ():
        columns = value if isinstance(value := getattr(settings, name), tuple) else [value or ""]
        if str(settings.time).casefold() in map(str.casefold, columns):
            raise FeduqError(f'time and {name} both name "{settings.time}". Leave one of them out.')


def needs_parts(settings: "Settings") -> str | None:
    """Say which setting needs one worker's update or a sum over only some workers, as what secure cannot do."""
    if settings.aggregator != "mean":
        return f"takes only the aggregator mean: {settings.aggregator} needs each worker's update"
    if settings.participation < 1:
        return f"needs a participation of 1: {_EVERY_SITE}"
    for name in ("sync_threshold", "round_timeout", "min_workers"):
        if getattr(settings, name) is not None:
            return f"waits for every worker and takes no {name}: {_EVERY_SITE}"
    return None

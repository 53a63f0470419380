"""How many held-out rows the coverage guarantee needs, and the warnings where there are too few."""

import math
from collections.abc import Sequence

from feduq.calibration.conformal import exact, fewest_scores
from feduq.config.settings import Settings
from feduq.data.holdout import THRESHOLD_SHARE
from feduq.data.labels import Label
from feduq.errors import listing, warn

_STEADY = 600  # scores, with which a coverage of 0.9 varies by about one point from split to split


def needed_share(settings: Settings, rows: int, class_counts: Sequence[int]) -> float:
    """Return the share of the rows to hold out for calibration, between 0.05 and 0.25.

    It aims at ten times the fewest scores that give a finite threshold, for the rarest class too.
    """
    if settings.group is not None:
        return 0.25  # it is the groups that count, and they are far fewer
    least = fewest_scores(exact(settings.coverage))
    share = max(_STEADY, 10 * least, 10 * fewest_scores(1 - exact(settings.false_alarms))) / rows
    if settings.coverage_by == "class" and any(class_counts):
        share = max(share, 10 * least / min(count for count in class_counts if count))
    return min(0.25, max(0.05, math.ceil(100 * share / THRESHOLD_SHARE) / 100))


def warn_of_too_few(settings: Settings, classes: Sequence[Label], counts: Sequence[int]) -> None:
    """Warn if too few rows or groups set the thresholds for the coverage or the false alarms that were asked for.

    `counts` holds their number for each class, or in regression as one number.
    """
    unit = "rows" if settings.group is None else "groups"

    def need(scores: int) -> str:
        rows = math.ceil(scores / THRESHOLD_SHARE / (settings.calibration_share or 1))
        return f"needs {scores:,} {unit} that set the threshold, of about {rows:,} in all at this calibration_share"

    least, total = fewest_scores(exact(settings.coverage)), sum(counts)
    if settings.group is not None and min(counts) < 2 * least:
        warn(
            f"Too few groups for a coverage of {settings.coverage}: it {need(2 * least)}, in each class, but only "
            f"{min(counts)} set the threshold. The true coverage may be far lower."
        )
    elif classes and settings.coverage_by == "class":
        if short := [f"{label} has {count}" for label, count in zip(classes, counts, strict=True) if count < least]:
            warn(
                f"Too few rows for a coverage of {settings.coverage}: each class {need(least)}, but {listing(short)}. "
                "Such a class is in every set, so other answers are ambiguous. Add rows, or set coverage_by to overall."
            )
    elif total < least:
        outcome = "Every set holds every label" if classes else "Every interval is infinite"
        warn(f"Too few rows for a coverage of {settings.coverage}: it {need(least)}, but there are {total}. {outcome}.")
    if settings.group is None and total < (least := fewest_scores(1 - exact(settings.false_alarms))):
        warn(
            f"Too few rows for false_alarms of {settings.false_alarms}: it {need(least)}, but there are {total}. "
            "No answer will be marked unfamiliar."
        )

"""How many held-out rows each promise needs, and the warnings where there are too few.

The model card finds an infinite threshold by itself. What it cannot find is recorded for it here.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from feduq.calibration.conformal import RISK, exact, fewest_scores
from feduq.calibration.default_cap import share_reaching
from feduq.calibration.promises import Histograms, Promises, fewest_answers
from feduq.calibration.statuses import Calibrated
from feduq.calibration.subgroups import MISSING, OTHER, subgroup_names
from feduq.config.settings import Settings
from feduq.data.holdout import THRESHOLD_SHARE
from feduq.data.labels import Label
from feduq.data.rows import Array
from feduq.errors import listing, note_for_card, warn, warn_on_card
from feduq.progress import log

_STEADY = 600  # scores, with which a coverage of 0.9 varies by about one point from split to split
_STEADY_ERRORS = 400  # wrong answers at the cap, with which an error a sixth below it can be shown
_STEADY_POSITIVES = 250  # with which 90% confidence costs about three points of sensitivity
_HARDLY = 0.05  # of the answers


class Wording(Protocol):
    """What the warnings say of a task."""

    @property
    def classes(self) -> Sequence[Label]: ...

    @property
    def unbounded(self) -> str: ...


def needed_share(settings: Settings, rows: int, counts: Array, positives: int = 0) -> float:
    """Return the share of the rows to hold out for calibration, between 0.05 and 0.25.

    It aims at ten times the fewest scores that give a finite threshold, for the rarest class and subgroup too. `counts`
    holds the rows of each, [subgroups, classes], and `positives` those of the class that `sensitivity` is about.
    """
    if settings.group is not None or (settings.stride or 0) < (settings.window or 0):  # overlapping windows form groups
        return 0.25  # it is the groups that count, and they are far fewer
    least = fewest_scores(exact(settings.coverage))
    share = max(_STEADY, 10 * least, 10 * fewest_scores(1 - exact(settings.false_alarms))) / rows
    counts = counts if settings.coverage_by == "class" else counts.sum(1)
    if counts.any():
        share = max(share, 10 * least / counts[counts > 0].min())
    if settings.max_error:
        share = max(share, _STEADY_ERRORS / settings.max_error / rows)
    if settings.sensitivity and positives:
        share = max(share, max(_STEADY_POSITIVES, 10 * fewest_positives(settings.sensitivity)) / positives)
    return min(0.25, max(0.05, math.ceil(100 * share / THRESHOLD_SHARE) / 100))


def fewest_positives(sensitivity: float) -> int:
    """Return the smallest number of positive rows that gives a decision threshold for this sensitivity."""
    return math.ceil(math.log(RISK) / math.log(sensitivity))


def warn_of_too_few(settings: Settings, task: Wording, counts: Sequence[int]) -> None:
    """Warn if too few units set the thresholds for the coverage or the false alarms that were asked for.

    `counts` holds their number for each of the task's conformal groups.
    """
    unit = {"group": "groups", "worker": "workers"}.get(settings.holdout_by or "", "rows")

    def need(scores: int) -> str:
        return _need(scores, unit, settings.calibration_share)

    least, total = fewest_scores(exact(settings.coverage)), sum(counts)
    if unit != "rows" and min(counts) < least:
        warn_on_card(
            "doubt",
            f"Too few {unit} for a coverage of {settings.coverage}: {'each class' if len(counts) > 1 else 'it'} "
            f"{need(least)}, but only {min(counts)} do{'es' * (min(counts) == 1)}. "
            "The true coverage may be far lower.",
        )
    elif len(counts) > 1 and settings.coverage_by == "class":
        if short := [
            f"class {label} has {count}" for label, count in zip(task.classes, counts, strict=True) if count < least
        ]:
            warn(
                f"Too few rows for a coverage of {settings.coverage}: each class {need(least)}, but {listing(short)}. "
                "Such a class is in every set, so other answers are ambiguous. Add rows, or set coverage_by to overall."
            )
    elif total < least:
        outcome = task.unbounded.capitalize()
        warn(f"Too few rows for a coverage of {settings.coverage}: it {need(least)}, but there are {total}. {outcome}.")
    if unit == "rows" and total < (least := fewest_scores(1 - exact(settings.false_alarms))):
        warn(
            f"Too few rows for false_alarms of {settings.false_alarms}: it {need(least)}, but there are {total}. "
            "No answer will be marked unfamiliar."
        )


def warn_of_unkept(
    promises: Promises, calibrated: Calibrated, found: Histograms, task: Wording, share: float | None
) -> None:
    """Warn of each subgroup, predicted class or sensitivity whose promise the rows keep only by giving no clear answer.

    `share` is the calibration_share, 1 where all rows are held out, or None where all rows set the thresholds.
    """
    calibration, classes = calibrated.calibration, task.classes
    assert calibration is not None
    counts = np.reshape([own.rows for own in found.scores.tallies()], calibration.thresholds.shape)
    least, short = fewest_scores(exact(promises.coverage)), []
    for (column, name), own in zip(subgroup_names(promises.subgroups), counts, strict=False):
        if own.any() or name not in (OTHER, MISSING):
            of = [f" of class {label}" for label in classes] if promises.by_class else [""]
            short += [f"{column} {name} has {count}{of[k]}" for k, count in enumerate(own) if count < least]
            if name in (OTHER, MISSING) and own.min() < least:
                where = f'where "{column}" is {name}'
                note_for_card("shortfall", f"Too few rows were held out {where}, so it may be that {task.unbounded}.")
    if short:
        what = "each class in each subgroup" if promises.by_class else "each subgroup"
        outcome = "There, such a class is in every set" if promises.by_class else f"There, {task.unbounded}"
        warn(
            f"Too few rows for a coverage of {promises.coverage} in the subgroups: {what} "
            f"{_need(least, 'rows', share)}, but {listing(short)}. {outcome}. Add rows, or use fewer subgroups."
        )
    if kinds := [
        kind for kind, on in zip(("gap", "category", "number"), calibration.flags_novel, strict=True) if not on
    ]:
        log.info(
            f"A {' or a '.join(kinds)} that training never saw does not make a row unfamiliar by itself: that would "
            "raise too many false alarms here."
        )
    positives = found.positives.tallies()[0].rows
    if promises.sensitivity and positives < (least := fewest_positives(promises.sensitivity)):
        label = classes[promises.positive]
        warn_on_card(
            "shortfall",
            f"Too few rows for a sensitivity of {promises.sensitivity}: class {label} {_need(least, 'rows', share)}, "
            f"but it has {positives}. Every answer is {label}.",
            f'Too few rows were held out for the sensitivity, so every answer is "{label}".',
        )
    never = [f'"{classes[k]}"' for k in calibration.never_ok]
    if calibration.default_cap is not None:
        _explain_cap(share_reaching(found.confidences, calibration.default_cap), never, 1 - promises.coverage)
    elif promises.max_error and never:
        warn(
            f"No answer {listing(never)} can be ok, since the rows do not show an error of at most "
            f"{promises.max_error} there. That takes {fewest_answers(promises.max_error):,} such answers without "
            "an error among the rows that set the threshold, and more with errors. Add rows, or raise max_error."
        )


def _explain_cap(reaching: float, never: list[str], limit: float) -> None:
    """Say why hardly any answer is ok, or none of some classes. `reaching` is the share that is sure enough."""
    rule = f"ok takes a confidence at which the held-out rows show at most {100 * limit:.3g}% of errors"
    if reaching < _HARDLY:
        warn(
            f"{'Hardly any' if reaching else 'No'} answer will be ok: {rule}, and the model is too weak for that, or "
            "the rows too few to show it. Add rows or better inputs, or set max_error to accept more errors."
        )
    elif never:
        log.info(f"No answer {listing(never)} will be ok: {rule}, and no such answer is that sure.")


def _need(scores: int, unit: str, share: float | None) -> str:
    """Say how many rows or groups must set a threshold, and how many that takes in all where a `share` is held out."""
    if not share:
        return f"needs {scores:,} {unit}"
    rows = math.ceil(scores / THRESHOLD_SHARE / share)
    at_share = " at this calibration_share" if share < 1 else ""
    return f"needs {scores:,} {unit} to set the threshold (which takes about {rows:,} in the data{at_share})"

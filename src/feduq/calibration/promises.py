"""What calibration is asked to promise, and the thresholds that keep those promises, from summed counts.

`max_error` is kept by Learn then Test (Angelopoulos et al. 2021). For each predicted class and each confidence of a
fixed grid, an exact binomial test asks whether the error of the answers above it exceeds the cap. The lowest confidence
at which that is rejected is taken, with Bonferroni's correction for the grid.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from feduq.calibration.conformal import EDGES, RISK, Histogram, Tally, exact, threshold, thresholds, tolerance_bound
from feduq.calibration.default_cap import default_cap
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Calibrated, Thresholds
from feduq.calibration.subgroups import Subgrouping, subgroup_count
from feduq.config.settings import parse_settings

_OFFSETS = torch.linspace(-3.5, 2.5, 19, dtype=torch.float64)
CONFIDENCES = 1 + len(_OFFSETS)


def grid(max_error: float) -> Tensor:
    """Return the thresholds on the log-odds of the predicted class, [CONFIDENCES]. The first lets every answer pass.

    The others lie around the confidence at which a calibrated answer is wrong as often as the cap allows.
    """
    return torch.cat([_OFFSETS.new_tensor([-math.inf]), _OFFSETS + math.log((1 - max_error) / max_error)])


def count_answers(
    log_odds: Tensor, labels: Tensor, wrong: Tensor, classes: int, max_error: float, weights: Tensor | None = None
) -> Tensor:
    """Count the answers that reach each threshold, and the wrong ones among them: [2, classes, CONFIDENCES].

    `labels` [N] holds the predicted classes, and `log_odds` [N] how sure the model is of them. Sums of `weights`
    [N] are rounded.
    """
    reached = (log_odds[:, None] >= grid(max_error)).double() * (1 if weights is None else weights[:, None])
    zeros = reached.new_zeros(classes, CONFIDENCES)
    return (
        torch.stack([zeros.index_add(0, labels, part) for part in (reached, reached * wrong[:, None])]).round().long()
    )


def least_log_odds(counts: Tensor, max_error: float) -> Tensor:
    """Return the lowest threshold that passes for each class, [classes], or infinity where none does."""
    answers, wrong = counts.numpy()
    passes = torch.from_numpy(scipy.stats.binom.cdf(wrong, answers, max_error) <= RISK / CONFIDENCES)
    return torch.where(passes, grid(max_error), math.inf).amin(1)


def fewest_answers(max_error: float) -> int:
    """Return the smallest number of answers of a class that can pass, which they do if none is wrong."""
    return math.ceil(math.log(RISK / CONFIDENCES) / math.log1p(-max_error))


_ALWAYS = 1e4  # log-odds that no probability has
KIND_BITS = np.array([1, 2, 4])  # of an unseen gap, category and number
KINDS = np.arange(8)[:, None] & KIND_BITS > 0  # [8, 3]: every combination of those, at the sum of its bits
Shares = tuple[float, float, float]


@dataclass(frozen=True)
class Promises:
    """The settings for decisions, resolved for one model."""

    coverage: float
    by_class: bool  # each class has thresholds of its own
    false_alarms: float
    subgroups: tuple[Subgrouping, ...] = ()
    max_error: float | None = None
    sensitivity: float | None = None
    positive: int = 1  # the class that `sensitivity` is about

    def __post_init__(self) -> None:
        """Refuse values that no setting can have, so that a site rejects a request with them."""
        parse_settings({name: getattr(self, name) for name in ("coverage", "false_alarms", "max_error", "sensitivity")})

    def shape(self, classes: int) -> tuple[int, int]:
        """Return the shape of the thresholds: [subgroups, classes], or 1 where all share theirs."""
        return subgroup_count(self.subgroups), classes if self.by_class else 1


@dataclass(frozen=True)
class Histograms:
    """The scores of the rows that set the thresholds."""

    scores: Histogram  # conformal scores, with one group for each threshold
    distances: Histogram  # log-distances with one group for each of the `KINDS`
    positives: Histogram  # under `sensitivity`, the positive rows' log-odds against their class
    confidences: Tensor  # the `confidence_counts`, which are of no classes where the default cap does not apply
    withheld: int = 0  # rows that are not among them, since their site or subgroup has too few


class HeldOut(Protocol):
    """The rows that set the thresholds, wherever they are."""

    def histograms(self, calibrated: Calibrated, scaling: Scaling, promises: Promises) -> Histograms:
        """Count the conformal scores under `scaling`, and the distances."""

    def answer_counts(self, calibrated: Calibrated, max_error: float) -> Tensor:
        """Return the sum of `count_answers`."""


def keep_promises(
    rows: HeldOut, calibrated: Calibrated, scaling: Scaling, promises: Promises, unseen: Shares = (0, 0, 0)
) -> tuple[Calibrated, Histograms]:
    """Return the calibration with all its thresholds, and the histograms that they were set from."""
    found = rows.histograms(calibrated, scaling, promises)
    calibrated = set_thresholds(calibrated, scaling, found, promises, unseen)
    if (cap := promises.max_error) and calibrated.calibration:
        least = least_log_odds(rows.answer_counts(calibrated, cap), cap)
        calibrated = replace(calibrated, calibration=replace(calibrated.calibration, least_log_odds=least))
    return calibrated, found


def set_thresholds(
    calibrated: Calibrated,
    scaling: Scaling,
    found: Histograms,
    promises: Promises,
    unseen: Shares = (0, 0, 0),
) -> Calibrated:
    """Return the calibration with the thresholds for sets or intervals, `ok`, `unfamiliar` and `sensitivity`.

    The conformal scores were taken under `scaling`. `unseen` holds the shares of new rows that are expected to have an
    unseen gap, category and number, beyond those that `found` shows.
    """
    sets = thresholds(found.scores, exact(promises.coverage)).view(subgroup_count(promises.subgroups), -1)
    familiar, flags_novel = _alarm_threshold(found.distances, exact(promises.false_alarms), unseen)
    cap = default_cap(found.confidences, 1 - promises.coverage) if found.confidences.numel() else None
    calibration = Thresholds(scaling, sets, familiar, promises.subgroups, flags_novel, default_cap=cap)
    calibrated = replace(calibrated, calibration=calibration)
    if promises.sensitivity is None:
        return calibrated
    shift = min(_ALWAYS, tolerance_bound(found.positives.tallies()[0], promises.sensitivity))
    return replace(calibrated, decision=(0.0, shift) if promises.positive else (shift, 0.0))


def _alarm_threshold(distances: Histogram, false_alarms: Fraction, unseen: Shares) -> tuple[Tensor, tuple[bool, ...]]:
    """Return the largest familiar log-distance, and whether an unseen gap, category and number raise an alarm.

    Such alarms count toward `false_alarms`. They may take half of it, but not so much that the rows are too few for a
    threshold on the distance. Numbers are served first and gaps last. Rows of a kind that is not served are judged by
    their distance.
    """
    groups = distances.tallies()
    weights = np.concatenate([own.weights for own in groups])
    shares = np.array([own.weights.sum() for own in groups]) / max(1, weights.sum())
    choices = {}
    for flags in map(tuple, KINDS[::-1].tolist()):
        flagged, expected = (KINDS & flags).any(1), float(np.dot(unseen, flags))
        if shares @ flagged + expected <= false_alarms / 2:
            bins = np.concatenate([own.bins for own in groups])
            bins[flagged.repeat([len(own.bins) for own in groups])] = len(EDGES) - 1
            order = bins.argsort()
            choices[flags] = threshold(Tally(bins[order], weights[order]), 1 - false_alarms + Fraction(expected))
    flags = min(choices, key=lambda own: math.isinf(choices[own]))
    return torch.tensor(choices[flags], dtype=torch.float64), flags

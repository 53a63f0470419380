"""Histograms of scores on one fixed grid, and split conformal thresholds (Vovk et al.) from their sums.

Among N held-out scores the threshold is that of rank ⌈level × (N + 1)⌉. The upper edge of its bin stands in
for it, which can only add coverage. Averaging the workers' own quantiles would not do: on skewed workers it
covers far too little. Where rows are weighted (`unit_weights.py`), N is the sum of the weights.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import scipy
import torch
from torch import Tensor

from feduq.calibration.scaling import logs
from feduq.calibration.unit_weights import ONE
from feduq.data.rows import Array

RISK = 0.1  # the chance that the held-out rows mislead: promises hold with 90% confidence
# Scores are logarithms. The bins are 0.002 wide near 0 and widen in step with the score, out to float64's range.
EDGES = torch.cat([torch.linspace(-7.3, 7.3, 8191, dtype=torch.float64).sinh(), torch.tensor([math.inf])])


@dataclass(frozen=True)
class Tally:
    """The weighted scores of one group."""

    bins: Array  # rising
    weights: Array  # in each of those bins

    @property
    def rows(self) -> int:
        """The least number of rows that it can stand for. Without weights, it is their number."""
        return max(int(self.weights.sum()) // ONE, len(np.unique(self.bins)))

    def edge(self, weight: int) -> float:
        """Return the lowest edge with that much weight below it, or else the edge above all scores."""
        return float(EDGES[self.bins[min(int(np.searchsorted(self.weights.cumsum(), weight)), len(self.bins) - 1)]])


@dataclass(frozen=True)
class Histogram:
    """A sparse histogram for each of several groups, such as the classes."""

    filled: Tensor  # [2, bins that hold a score]: group × len(EDGES) + bin, in rising order, and the count
    groups: int = 1
    one: int = 1  # what an independent row counts as

    @staticmethod
    def of(scores: Tensor, group: Tensor | int = 0, groups: int = 1, weights: Tensor | None = None) -> "Histogram":
        """Count the scores [N], or sum their `row_weights`. `group` gives each score's group."""
        bins = torch.searchsorted(EDGES, scores.nan_to_num(math.inf).contiguous()).clamp(max=len(EDGES) - 1)
        if weights is None:
            return Histogram(torch.stack((bins + group * len(EDGES)).unique(return_counts=True)), groups)
        return Histogram(_summed(bins + group * len(EDGES), weights), groups, ONE)

    def __add__(self, other: "Histogram") -> "Histogram":
        return replace(self, filled=_summed(*torch.cat([self.filled, other.filled], 1)))

    def tallies(self) -> list[Tally]:
        """Return the weighted scores of each group."""
        bins, counts = self.filled.numpy()
        ends = np.searchsorted(bins, np.arange(1, self.groups) * len(EDGES))
        return list(map(Tally, np.split(bins % len(EDGES), ends), np.split(counts * (ONE // self.one), ends)))

    def by_group(self) -> list[Array]:
        """Return, for each group, the bin of each of its scores in rising order. The rows must have no weights."""
        bins = np.repeat(*self.filled.numpy())
        return np.split(bins % len(EDGES), np.searchsorted(bins, np.arange(1, self.groups) * len(EDGES)))


def _summed(bins: Tensor, counts: Tensor) -> Tensor:
    bins, place = bins.unique(return_inverse=True)
    return torch.stack([bins, torch.zeros_like(bins).index_add_(0, place, counts)])


def label_scores(probabilities: Tensor) -> Tensor:
    """Return each label's conformal score, [N, K], which is 1 − p in log-odds.

    For the top label, 1 − p is taken as the sum of the other probabilities, which does not round to 0.
    """
    top = probabilities.argmax(1, keepdim=True)
    rest = (1 - probabilities).scatter(1, top, probabilities.scatter(1, top, 0.0).sum(1, keepdim=True))
    return logs(rest) - logs(probabilities)


def thresholds(histogram: Histogram, level: Fraction) -> Tensor:
    """Return each group's threshold at this level, [groups]."""
    return EDGES.new_tensor([threshold(scores, level) for scores in histogram.tallies()])


def threshold(scores: Tally, level: Fraction) -> float:
    """Return the threshold at this level.

    Too few rows give infinity, which admits everything. Enough rows of too few units give the largest score.
    """
    if level * (scores.rows + 1) > scores.rows:
        return math.inf
    return scores.edge(math.ceil(level * (int(scores.weights.sum()) + ONE)))


def least_threshold(scores: Tally, level: float) -> float:
    """Return a threshold that these scores need at least: that for one standard error less than the level."""
    lower = level - math.sqrt(level * (1 - level) / max(1, scores.rows))
    needed = threshold(scores, Fraction(lower)) if scores.rows >= 2 / (1 - level) else math.inf
    return needed if math.isfinite(needed) else -math.inf


def tolerance_bound(scores: Tally, level: float) -> float:
    """Return the lowest threshold that admits the share `level` of new scores with 90% confidence (Wilks 1941)."""
    if scipy.stats.binom.ppf(1 - RISK, scores.rows, level) >= scores.rows:
        return math.inf
    rows = max(1, (total := int(scores.weights.sum())) // ONE)
    return scores.edge((int(scipy.stats.binom.ppf(1 - RISK, rows, level)) + 1) * total // rows)


def exact(share: float) -> Fraction:
    """Return a share as the exact decimal fraction that the user wrote.

    In floats, 0.07 × 100 is a little more than 7, and its ceiling is 8.
    """
    return Fraction(str(share))


def fewest_scores(level: Fraction) -> int:
    """Return the smallest number of held-out scores that gives a finite threshold at this level."""
    return math.ceil(level / (1 - level))

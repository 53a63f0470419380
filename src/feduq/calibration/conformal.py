"""Histograms of scores on one fixed grid, and split conformal thresholds (Vovk et al.) from their sums.

Among N held-out scores the threshold is that of rank ⌈level × (N + 1)⌉. The upper edge of its bin stands in
for it, which can only add coverage. Averaging the workers' own quantiles would not do: on skewed workers it
covers far too little.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import torch
from scipy.stats import binom
from torch import Tensor

from feduq.calibration.scaling import logs
from feduq.data.rows import Array

RISK = 0.1  # the chance that the held-out rows mislead: promises hold with 90% confidence
# Scores are logarithms. The bins are 0.002 wide near 0 and widen in step with the score, out to float64's range.
EDGES = torch.cat([torch.linspace(-7.3, 7.3, 8191, dtype=torch.float64).sinh(), torch.tensor([math.inf])])


@dataclass(frozen=True)
class Histogram:
    """A sparse histogram for each of several groups, such as the classes."""

    filled: Tensor  # [2, bins that hold a score]: group × len(EDGES) + bin, in rising order, and the count
    groups: int = 1

    @staticmethod
    def of(scores: Tensor, group: Tensor | int = 0, groups: int = 1) -> "Histogram":
        """Count the scores [N]. `group` gives each score's group."""
        bins = torch.searchsorted(EDGES, scores.nan_to_num(math.inf).contiguous()).clamp(max=len(EDGES) - 1)
        return Histogram(torch.stack((bins + group * len(EDGES)).unique(return_counts=True)), groups)

    def __add__(self, other: "Histogram") -> "Histogram":
        bins, counts = torch.cat([self.filled, other.filled], 1)
        bins, place = bins.unique(return_inverse=True)
        return Histogram(torch.stack([bins, torch.zeros_like(bins).index_add_(0, place, counts)]), self.groups)

    def by_group(self) -> list[Array]:
        """Return, for each group, the bin of each of its scores in rising order."""
        bins = np.repeat(*self.filled.numpy())
        return np.split(bins % len(EDGES), np.searchsorted(bins, np.arange(1, self.groups) * len(EDGES)))


def label_scores(probabilities: Tensor) -> Tensor:
    """Return each label's conformal score, [N, K], which is 1 − p in log-odds.

    For the top label, 1 − p is taken as the sum of the other probabilities, which does not round to 0.
    """
    top = probabilities.argmax(1, keepdim=True)
    rest = (1 - probabilities).scatter(1, top, probabilities.scatter(1, top, 0.0).sum(1, keepdim=True))
    return logs(rest) - logs(probabilities)


def thresholds(histogram: Histogram, level: Fraction) -> Tensor:
    """Return each group's threshold at this level, [groups]."""
    return EDGES.new_tensor([threshold(bins, level) for bins in histogram.by_group()])


def threshold(bins: Array, level: Fraction) -> float:
    """Return the threshold at this level, from the bin of each score in rising order.

    Too few scores give infinity, which admits everything.
    """
    return _edge(bins, math.ceil(level * (len(bins) + 1)))


def tolerance_bound(bins: Array, level: float) -> float:
    """Return the lowest threshold that admits the share `level` of new scores with 90% confidence (Wilks 1941)."""
    return _edge(bins, int(binom.ppf(1 - RISK, len(bins), level)) + 1)


def _edge(bins: Array, rank: int) -> float:
    return float(EDGES[bins[rank - 1]]) if rank <= len(bins) else math.inf


def exact(share: float) -> Fraction:
    """Return a share as the exact decimal fraction that the user wrote.

    In floats, 0.07 × 100 is a little more than 7, and its ceiling is 8.
    """
    return Fraction(str(share))


def fewest_scores(level: Fraction) -> int:
    """Return the smallest number of held-out scores that gives a finite threshold at this level."""
    return math.ceil(level / (1 - level))

"""Split conformal thresholds (Vovk et al.) from the workers' summed histograms.

Among N held-out scores the threshold is that of rank ⌈level × (N + 1)⌉. The upper edge of its bin stands in
for it, which can only add coverage. Averaging the workers' own quantiles would not do: on skewed workers it
covers far too little.
"""

import math
from fractions import Fraction

import torch
from torch import Tensor

from feduq.calibration.histogram import EDGES, Histogram
from feduq.calibration.temperature import logs


def label_scores(probabilities: Tensor) -> Tensor:
    """Return each label's conformal score, [N, K], which is 1 − p in log-odds.

    For the top label, 1 − p is taken as the sum of the other probabilities, which does not round to 0.
    """
    top = probabilities.argmax(1, keepdim=True)
    rest = (1 - probabilities).scatter(1, top, probabilities.scatter(1, top, 0.0).sum(1, keepdim=True))
    return logs(rest) - logs(probabilities)


def thresholds(histogram: Histogram, level: Fraction) -> Tensor:
    """Return each group's threshold at this level, [groups].

    A group with too few scores gets infinity, which admits everything.
    """
    result = torch.full((histogram.groups,), math.inf, dtype=torch.float64)
    for group, bins in enumerate(histogram.by_group()):
        if (rank := math.ceil(level * (len(bins) + 1))) <= len(bins):
            result[group] = EDGES[bins[rank - 1]]
    return result


def exact(share: float) -> Fraction:
    """Return a share as the exact decimal fraction that the user wrote.

    In floats, 0.07 × 100 is a little more than 7, and its ceiling is 8.
    """
    return Fraction(str(share))


def fewest_scores(level: Fraction) -> int:
    """Return the smallest number of held-out scores that gives a finite threshold at this level."""
    return math.ceil(level / (1 - level))

"""Split conformal thresholds (Vovk et al.) from the workers' summed histograms.

Among N held-out scores the threshold is that of rank ⌈level × (N + 1)⌉. The upper edge of its bin stands in
for it, which can only add coverage. Averaging the workers' own quantiles would not do: on skewed workers it
covers far too little.
"""

import math
from fractions import Fraction

from scipy.stats import binom
from torch import Tensor

from feduq.calibration.error_bound import RISK
from feduq.calibration.histogram import EDGES, Histogram
from feduq.calibration.temperature import logs
from feduq.data.rows import Array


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

"""Split conformal thresholds (Vovk et al.) from the workers' summed histograms.

Among N held-out scores the threshold is that of rank ⌈level × (N + 1)⌉. The upper edge of its bin stands in
for it, which can only add coverage. Averaging the workers' own quantiles would not do: on skewed workers it
covers far too little.
"""

import math
from collections.abc import Iterable
from fractions import Fraction

import torch
from torch import Tensor

from feduq.calibration.temperature import logs

# Scores are logarithms. The bins are 0.002 wide near 0 and widen in step with the score, out to float64's range.
EDGES = torch.cat([torch.linspace(-7.3, 7.3, 8191, dtype=torch.float64).sinh(), torch.tensor([math.inf])])


def label_scores(probabilities: Tensor) -> Tensor:
    """[N, K]: 1 − p in log-odds. For the top label 1 − p is the sum of the others, which does not round to 0."""
    top = probabilities.argmax(1, keepdim=True)
    rest = (1 - probabilities).scatter(1, top, probabilities.scatter(1, top, 0.0).sum(1, keepdim=True))
    return logs(rest) - logs(probabilities)


def histogram(scores: Tensor, groups: Tensor | None = None) -> Tensor:
    """[2, filled bins]: the place and the count of each bin that holds a score. A group has bins of its own."""
    places = torch.searchsorted(EDGES, scores.nan_to_num(math.inf).contiguous()).clamp(max=len(EDGES) - 1)
    return torch.stack((places if groups is None else places + groups * len(EDGES)).unique(return_counts=True))


def thresholds(histograms: Iterable[Tensor], level: Fraction, groups: int = 1) -> Tensor:
    """[groups]. A group with too few scores gets infinity, which admits everything."""
    places, counts = torch.cat(list(histograms), 1)
    places, order = places.sort()
    below = torch.cat([torch.zeros(1, dtype=torch.int64), counts[order].cumsum(0)])
    starts = below[torch.searchsorted(places, torch.arange(groups + 1) * len(EDGES))].tolist()
    result = torch.full((groups,), math.inf, dtype=torch.float64)
    for group in range(groups):
        count = starts[group + 1] - starts[group]
        rank = math.ceil(level * (count + 1))
        if rank <= count:
            result[group] = EDGES[places[torch.searchsorted(below, starts[group] + rank) - 1] % len(EDGES)]
    return result


def exact(share: float) -> Fraction:
    """As the user wrote it: in floats, 0.07 × 100 is a little more than 7, and its ceiling is 8."""
    return Fraction(str(share))


def fewest_scores(level: Fraction) -> int:
    """That give a finite threshold."""
    return math.ceil(level / (1 - level))

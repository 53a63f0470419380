"""Histograms of scores on one fixed grid, which workers can add up and the coordinator can take quantiles of."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array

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

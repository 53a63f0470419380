"""Counting scores under differential privacy, and the threshold that such counts give.

A threshold needs the number of scores above each edge. Noise on each bin would add up over those sums. So the counts
are first multiplied by the square root C of the summing matrix, and the noisy result by C again (Fichtenberger et al.
2023). The noise then grows only with the logarithm of the number of bins.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from scipy.linalg import toeplitz
from scipy.optimize import isotonic_regression
from torch import Tensor

_MARGIN = 1.0  # standard deviations of the noise, by which a threshold errs on the safe side


@dataclass(frozen=True, eq=False)
class Bins:
    """Bins for scores that are logarithms, from the highest down. The first holds all above the highest edge."""

    edges: Tensor  # falling

    @cached_property
    def root(self) -> Tensor:
        """The lower triangular matrix whose square sums the counts from the first bin on."""
        steps = np.arange(1, len(self.edges) + 1)
        return torch.from_numpy(np.tril(toeplitz(np.cumprod([1, *(1 - 0.5 / steps)]))))

    @cached_property
    def sensitivity(self) -> float:
        """The length of the longest column of `root`."""
        return float(self.root[:, 0].norm())

    def encode(self, scores: Tensor, group: Tensor | int = 0, groups: int = 1) -> Tensor:
        """Count the scores [N] of each group, as [groups, bins]. One more score moves that by a length of at most 1."""
        bins = len(self.root)
        places = torch.searchsorted(-self.edges, -scores.nan_to_num(math.inf).contiguous(), right=True) + group * bins
        return places.bincount(minlength=groups * bins).view(groups, bins).double() @ self.root.T / self.sensitivity

    def threshold(self, encoded: Tensor, noise: float, level: float, interpolate: bool = False) -> float:
        """Return a score that the share `level` of new scores stays below, or infinity if the counts do not show one.

        `encoded` [bins] has Gaussian noise of the standard deviation `noise`. Without noise, this is the upper edge of
        the bin that holds the conformal quantile. `interpolate` gives a place within that bin, if it holds few.
        """
        sums = self.sensitivity * self.root
        above, rows = (sums @ encoded)[:-1], float(sums[-1] @ encoded)
        spread = noise * (sums[:-1] - (1 - level) * sums[-1]).norm(dim=1)
        above = isotonic_regression((above + _MARGIN * spread).numpy()).x
        allowed = (1 - level) * (rows + 1) - 1 + 1e-9
        if above[0] > allowed:
            return math.inf
        at = int(np.searchsorted(above, allowed, "right")) - 1
        if not interpolate or above[at : at + 2][-1] > 2 * allowed:  # the scores of a full bin may all be equal
            return float(self.edges[at])
        return float(np.interp(allowed, above[at : at + 2], self.edges[at : at + 2].numpy()))

    def rows_needed(self, noise: float, level: float) -> float:
        """Return the number of scores with which the margin for that noise takes a third of 1 − `level`."""
        return (3 * _MARGIN * noise * self.sensitivity**2 + 1) / (1 - level)

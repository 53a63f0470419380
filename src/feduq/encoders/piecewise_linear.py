"""The piecewise-linear encoding of numbers by bins (Gorishniy et al. 2022)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor


class PiecewiseLinear:
    """Maps standardised rows [N, inputs] to the same rows, cut off at their limits, followed by one input for each bin.

    A bin's input rises in a straight line from its lower edge to its upper one, and is constant outside them. So a
    network can learn a sharp bend in a column's effect. At a column's mean all its bins are 0, so that a gap, which is
    stored as the mean, gives no input.
    """

    def __init__(self, bins: Mapping[int, tuple[Sequence[float], float]], limits: Sequence[float]) -> None:
        """`bins` holds, by an input's index, its rising, standardised edges and how far each of its bins rises."""
        rows = [(at, *pair, height) for at, (edges, height) in bins.items() for pair in pairwise(edges)]
        source, low, high, height = torch.from_numpy(np.array(rows, float).reshape(-1, 4).T)
        slope = height / (high - low).clamp(min=1e-30)
        at_mean = (-low * slope).clamp(0 * height, height)
        # The inputs themselves pass as bins of slope 1, so that one pass makes the whole result.
        ends, zeros = torch.tensor(limits).double(), torch.zeros(len(limits)).double()
        own = torch.arange(len(ends)), zeros, zeros + 1, zeros, -ends, ends
        of_bins = source.long(), low, slope, at_mean, -at_mean, height - at_mean
        source, *parts = map(torch.cat, zip(own, of_bins, strict=True))
        self._tensors = {source.device: (source, *(part.float() for part in (ends, *parts)))}

    def __call__(self, x: Tensor) -> Tensor:
        source, _, low, slope, at_mean, least, most = self._on(x.device)
        return x.index_select(1, source).sub_(low).mul_(slope).sub_(at_mean).clamp(least, most)

    def cut_off(self, x: Tensor) -> Tensor:
        """Return the rows with each input within its limit."""
        limits = self._on(x.device)[1]
        return x.clamp(-limits, limits)

    def _on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._tensors:
            self._tensors[device] = tuple(part.to(device) for part in next(iter(self._tensors.values())))
        return self._tensors[device]

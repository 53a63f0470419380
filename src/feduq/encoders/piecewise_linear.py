"""The piecewise-linear encoding of numbers by bins (Gorishniy et al. 2022)."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.data.bisection import edges_below

_MANY_IN_ALL, _MANY_EACH = 512, 16  # bins, from which a look-up is quicker than the dense product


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

        self._counts = [len(edges) - 1 for edges, _ in bins.values() if len(edges) > 1]
        self._heights = height.float()

    @property
    def has_many(self) -> bool:
        """Whether `looked_up` is the quicker way to a linear layer's output."""
        return sum(self._counts) >= max(_MANY_IN_ALL, _MANY_EACH * len(self._counts))

    def looked_up(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return `F.linear(self(x), weight, bias)` for rows on the CPU, without making the bins.

        The bins below a value are full and those above it empty. So a column adds a running sum of its bins' weights,
        which is looked up at the edges on either side of the value, and interpolated.
        """
        source, limits, low, slope, at_mean, _, _ = self._on(x.device)
        counts, inputs = torch.tensor(self._counts), len(limits)
        real = (steps := torch.arange(max(self._counts))) < counts[:, None]
        bins = (counts.cumsum(0) - counts)[:, None] + steps * real  # [columns, the most bins]
        heights, places = self._heights[bins], inputs + bins
        sums = F.pad((weight.T[places] * heights[..., None]).cumsum(1), (0, 0, 1, 0))
        values, lows = x.T[source[places[:, 0]]].contiguous(), low[places].masked_fill(~real, torch.inf)
        found = edges_below(lows[:, 1:], values)
        shares = ((values - lows.gather(1, found)) * (slope[places] / heights).gather(1, found)).clamp_(0, 1).T
        below = found.T + sums.shape[1] * torch.arange(len(sums))
        sides, weights = torch.cat([below, below + 1], 1), torch.cat([1 - shares, shares], 1)
        of_bins = F.embedding_bag(sides, sums.flatten(0, 1), mode="sum", per_sample_weights=weights)
        return of_bins.add_(F.linear(self.cut_off(x), weight[:, :inputs], bias - weight @ at_mean))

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

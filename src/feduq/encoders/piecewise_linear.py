"""The piecewise-linear encoding of numbers by bins (Gorishniy et al. 2022).

Its constants belong to the saved-model format.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

_FARTHEST = 4.0  # standard deviations


class PiecewiseLinear:
    """Maps standardised rows [N, inputs] to the same rows, clipped, followed by one input for each bin.

    A bin's input rises in a straight line from its lower edge to its upper one, and is constant outside them. So a
    network can learn a sharp bend in a column's effect, and no value can give it a large input. At a column's mean all
    its bins are 0, so that a gap, which is stored as the mean, gives no input.
    """

    def __init__(self, edges: Mapping[int, Sequence[float]], height: float) -> None:
        """`edges` holds the rising, standardised edges of some inputs, by their index. Each bin rises by `height`."""
        bins = [(at, own[b], own[b + 1]) for at, own in edges.items() for b in range(len(own) - 1)]
        source, low, high = torch.from_numpy(np.array(bins, float).reshape(-1, 3).T)
        slope = height / (high - low).clamp(min=1e-30)
        at_mean = (-low * slope).clamp(0, height)
        parts = low, slope, at_mean, -at_mean, height - at_mean
        self._tensors = {source.device: (source.long(), *(part.float() for part in parts))}

    def __call__(self, x: Tensor) -> Tensor:
        if x.device not in self._tensors:
            self._tensors[x.device] = tuple(part.to(x.device) for part in next(iter(self._tensors.values())))
        source, low, slope, at_mean, least, most = self._tensors[x.device]
        bins = ((x.index_select(1, source) - low) * slope - at_mean).clamp(least, most)
        return torch.cat([x.clamp(-_FARTHEST, _FARTHEST), bins], 1)

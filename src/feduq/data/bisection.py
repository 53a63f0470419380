"""Finding the bins of many values among a few edges."""

import torch
import torch.nn.functional as F
from torch import Tensor


def edges_below(edges: Tensor, values: Tensor, or_equal: bool = False) -> Tensor:
    """Count a line's rising edges [lines, E] below each of its values [lines, N], on the CPU. NaN has none below it.

    This bisection has no branches, and takes less than half the time of `searchsorted`.
    """
    halvings, passes = edges.shape[1].bit_length(), torch.ge if or_equal else torch.gt
    edges = F.pad(edges, (0, 2**halvings - 1 - edges.shape[1]), value=torch.nan)
    found = torch.zeros(values.shape, dtype=torch.long)
    for step in (2**power for power in reversed(range(halvings))):
        found.add_(passes(values, edges[:, step - 1 :].gather(1, found)), alpha=step)
    return found

"""Temperature scaling (Guo et al.) of log p̄, at the optimum of the pooled held-out loss.

The loss is convex in β = 1/T. Workers sum its first and second derivative over one grid of β, so a single
exchange finds the root of the first.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

GRID = torch.logspace(-1.5, 1.5, 121, dtype=torch.float64)  # of β


@dataclass(frozen=True)
class TemperatureSums:
    """The sums over held-out rows from which the temperature is found."""

    derivatives: Tensor  # [2, grid]: the loss's first and second, at each β of `GRID`
    margins: Tensor  # the true class's logit minus the largest other one
    rows: int


def logs(probabilities: Tensor) -> Tensor:
    """Return the logarithms. A value of 0 counts as the smallest float64, so that the result is finite."""
    return probabilities.clamp(min=torch.finfo(torch.float64).tiny).log()


def derivatives(logits: Tensor, y: Tensor) -> TemperatureSums:
    """Sum the loss's derivatives over the rows. `logits` is [N, K], and `y` [N] holds the true classes."""
    z = logits - logits.gather(1, y[:, None])
    sums = []
    for betas in GRID.split(max(1, 2**20 // max(1, z.numel()))):
        p = (betas[:, None, None] * z).softmax(-1)
        mean = (p * z).sum(-1)
        sums.append(torch.stack([mean.sum(1), (p * (z - mean[..., None]).square()).sum((1, 2))]))
    margins = -z.scatter(1, y[:, None], -torch.inf).amax(1)
    return TemperatureSums(torch.cat(sums, 1), margins.sum(), len(y))


def best_temperature(sums: TemperatureSums) -> float:
    """Return the temperature with the least loss. It is 1 without rows, or if the model is no better than chance.

    Where no held-out answer is wrong, the loss falls without end. The targets are then smoothed as Platt's are: each of
    N rows gives the share 1 / (N + 2) to its likeliest other class, which adds a constant to the slope.
    """
    (slope, curvature), grid = sums.derivatives.numpy(), GRID.numpy()
    if slope[-1] <= 0:
        slope = slope + float(sums.margins) / (sums.rows + 2)
    if not slope[0] < 0:
        return 1.0
    if slope[-1] <= 0:
        return float(1 / grid[-1])
    at = int(np.argmax(slope > 0)) - 1
    # Between two grid points, the cubic through their slopes and curvatures.
    t, width = np.linspace(0, 1, 1001), grid[at + 1] - grid[at]
    ends = (1 + 2 * t) * (1 - t) ** 2 * slope[at] + t**2 * (3 - 2 * t) * slope[at + 1]
    cubic = ends + width * t * (1 - t) * ((1 - t) * curvature[at] - t * curvature[at + 1])
    return float(1 / (grid[at] + width * np.interp(0, np.maximum.accumulate(cubic), t)))

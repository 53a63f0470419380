"""Temperature scaling (Guo et al.) of log p̄, at the optimum of the pooled held-out loss.

The loss is convex in β = 1/T. Workers sum its first and second derivative over one grid of β, so a single
exchange finds the root of the first.
"""

import numpy as np
import torch
from torch import Tensor

GRID = torch.logspace(-1.5, 1.5, 121, dtype=torch.float64)  # of β


def logs(probabilities: Tensor) -> Tensor:
    """Return the logarithms. A value of 0 counts as the smallest float64, so that the result is finite."""
    return probabilities.clamp(min=torch.finfo(torch.float64).tiny).log()


def tempered(probabilities: Tensor, temperature: float) -> Tensor:
    """Return probabilities [..., K] rescaled by the temperature."""
    return (logs(probabilities) / temperature).softmax(-1)


def derivatives(probabilities: Tensor, y: Tensor) -> Tensor:
    """Return the loss's first and second derivative at each β of `GRID`, summed over the rows: [2, grid].

    `probabilities` is [N, K], and `y` [N] holds the true classes.
    """
    z = logs(probabilities)
    z = z - z.gather(1, y[:, None])
    sums = []
    for betas in GRID.split(max(1, 2**20 // max(1, z.numel()))):
        p = (betas[:, None, None] * z).softmax(-1)
        mean = (p * z).sum(-1)
        sums.append(torch.stack([mean.sum(1), (p * (z - mean[..., None]).square()).sum((1, 2))]))
    return torch.cat(sums, 1)


def best_temperature(sums: Tensor) -> float:
    """Return the temperature with the least loss, from the summed `derivatives` [2, grid].

    It is 1 where the loss has no minimum in range, as when no held-out answer is wrong.
    """
    (slope, curvature), grid = sums.numpy(), GRID.numpy()
    if not slope[0] < 0 < slope[-1]:
        return 1.0
    at = int(np.argmax(slope > 0)) - 1
    # Between two grid points, the cubic through their slopes and curvatures.
    t, width = np.linspace(0, 1, 1001), grid[at + 1] - grid[at]
    ends = (1 + 2 * t) * (1 - t) ** 2 * slope[at] + t**2 * (3 - 2 * t) * slope[at + 1]
    cubic = ends + width * t * (1 - t) * ((1 - t) * curvature[at] - t * curvature[at + 1])
    return float(1 / (grid[at] + width * np.interp(0, np.maximum.accumulate(cubic), t)))

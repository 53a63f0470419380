"""The slow factors of a log's numbers, and the channels that a built-in network gets of a window.

Where a machine's operating condition changes from row to row, it swamps the wear in every sensor. The factors are the
combinations of the sensors that change most slowly, in which the condition cancels. They are the maximum
autocorrelation factors of Switzer and Green (1984), also known as slow features.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array

MOST_FACTORS = 8
FARTHEST = 16.0  # standard deviations, at which a number or a factor is cut off
_LEAST_CORRELATION = 0.2
_RIDGE = 1e-6


def slow_factors(covariance: Array, of_steps: Array) -> Array:
    """Return the weights [factors, numbers] from the covariance of the rows, and that of the steps between them.

    Each factor's standard deviation is its autocorrelation, so that noise counts for little.
    """
    variances, axes = np.linalg.eigh(covariance)
    whitening = axes / np.sqrt(variances.clip(min=0) + _RIDGE)
    correlations, turns = np.linalg.eigh(whitening.T @ (covariance - of_steps / 2) @ whitening)
    weights = (whitening @ turns * correlations).T[correlations > _LEAST_CORRELATION][::-1][:MOST_FACTORS]
    largest = np.take_along_axis(weights, np.abs(weights).argmax(1)[:, None], 1)
    return np.asarray(weights * np.sign(largest))  # an eigenvector's sign is chance


class Channels:
    """Maps windows [N, inputs, T] to their numbers, followed by the factors and by all other inputs.

    A gap takes the mean of its window's other values, and so does a factor where one of its numbers has a gap.
    """

    def __init__(
        self, inputs: int, numbers: Sequence[tuple[int, int | None, float]], factors: Sequence[Sequence[float]]
    ) -> None:
        """`numbers` holds each one's input, that of its gap, and its limit. A factor's last weight is its offset."""
        places = [at for at, _, _ in numbers]
        weights = torch.tensor(factors).reshape(len(factors), len(numbers) + 1).float()
        gaps = torch.zeros(len(numbers), inputs)
        for row, (_, gap, _) in enumerate(numbers):
            if gap is not None:
                gaps[row, gap] = 1
        self._has_gaps = bool(gaps.any())
        self._tensors = (
            torch.tensor(places, dtype=torch.int64),
            torch.tensor([at for at in range(inputs) if at not in places], dtype=torch.int64),
            torch.tensor([min(limit, FARTHEST) for _, _, limit in numbers])[:, None],
            weights[:, :-1].contiguous(),
            weights[:, -1:].contiguous(),
            torch.cat([gaps, (weights[:, :-1] != 0).float() @ gaps]),
        )

    def __call__(self, x: Tensor) -> Tensor:
        if self._tensors[0].device != x.device:
            self._tensors = tuple(own.to(x.device) for own in self._tensors)  # type: ignore[assignment]
        if torch.is_autocast_enabled(x.device.type):  # a factor is a small difference of large terms
            with torch.autocast(x.device.type, enabled=False):
                return self(x)
        numbers, others, limits, weights, offsets, gaps = self._tensors
        values = x.index_select(1, numbers).clamp(-limits, limits)
        if len(weights):
            values = torch.cat([values, (weights @ values + offsets).clamp(-FARTHEST, FARTHEST)], 1)
        if self._has_gaps:
            present = (1 - gaps @ x).clamp(min=0)
            values = values * present
            values = values + (1 - present) * (values.sum(2, keepdim=True) / present.sum(2, keepdim=True).clamp(min=1))
        return torch.cat([values, x.index_select(1, others)], 1) if len(others) else values

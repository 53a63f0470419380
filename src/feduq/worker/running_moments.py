"""The running mean and variance of weights over a worker's steps, which SWAG needs."""

import torch
from torch import Tensor


class Welford:
    """Keeps each worker's running mean and population variance, as [workers, weights], by Welford's algorithm."""

    def __init__(self, start: Tensor) -> None:
        self.mean, self._deviation = start.clone(), torch.zeros_like(start)
        self._count = start.new_zeros(len(start), 1)

    def add(self, values: Tensor) -> None:
        """Add one step's weights [active workers, weights]. The active workers are the first, and may become fewer."""
        rows = len(values)
        gap = values - self.mean[:rows]
        self.mean[:rows].addcdiv_(gap, self._count[:rows].add_(1))
        self._deviation[:rows].addcmul_(gap, values - self.mean[:rows])

    @property
    def variance(self) -> Tensor:
        return (self._deviation / self._count.clamp(min=1)).clamp_(min=0)

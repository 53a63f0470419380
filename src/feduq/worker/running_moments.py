"""The running mean and variance of weights over a worker's steps, which SWAG needs."""

import torch
from torch import Tensor


class Welford:
    """Running mean and population variance of the first rows of a matrix, which may become fewer."""

    def __init__(self, start: Tensor) -> None:
        self.mean, self._deviation = start.clone(), torch.zeros_like(start)
        self._count = start.new_zeros(len(start), 1)

    def add(self, values: Tensor) -> None:
        rows = len(values)
        gap = values - self.mean[:rows]
        self.mean[:rows].addcdiv_(gap, self._count[:rows].add_(1))
        self._deviation[:rows].addcmul_(gap, values - self.mean[:rows])

    @property
    def variance(self) -> Tensor:
        return (self._deviation / self._count.clamp(min=1)).clamp_(min=0)

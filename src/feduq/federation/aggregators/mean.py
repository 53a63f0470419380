"""The weighted mean of FedAvg. It is summed as the updates arrive, so its memory does not grow with the workers."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Mean:
    """The aggregator that takes the weighted mean of the deltas."""

    robust = False
    _weight, _sum = 0.0, torch.zeros(())

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        self._weight += float(weights.sum())
        self._sum = self._sum + weights @ deltas

    def result(self) -> Tensor:
        return self._sum / self._weight

"""The spread of the targets within the workers, from which their skew is measured."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.federation.queries import Statistic, WorkerData
from feduq.tasks.registry import AnyTask

_FARTHEST = 4.0  # standard deviations of a numeric target, so that a wild one cannot make the sum


@dataclass(frozen=True)
class TargetSpread(Statistic[Tensor]):
    """Sums the squared offsets of the encoded targets from their own worker's mean, and the degrees of freedom: [2].

    A class counts as its one-hot vector. Unlike other statistics, the sum depends on who holds which rows.
    """

    task: AnyTask

    def zero(self, network: None) -> Tensor:
        return torch.zeros(2, dtype=torch.float64)

    def compute(self, worker: WorkerData) -> Tensor:
        targets = self.task.encode(worker.rows.labels).numpy()
        if not len(targets):
            return self.zero(None)
        if np.issubdtype(targets.dtype, np.floating):
            variance = targets.astype(float).clip(-_FARTHEST, _FARTHEST).var()
        else:
            variance = 1 - np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
        return torch.tensor([len(targets) * variance, len(targets) - 1], dtype=torch.float64)

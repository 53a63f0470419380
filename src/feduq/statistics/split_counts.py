"""The number of rows that are trained on, and of those that set the conformal thresholds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.federation.queries import Statistic, WorkerData
from feduq.models.network import Network


@dataclass(frozen=True)
class TrainingRows(Statistic[int]):
    """Counts the rows that are not held out."""

    row_set = "training"

    def zero(self, network: Network) -> int:
        return 0

    def compute(self, worker: WorkerData) -> int:
        return len(worker.places)


@dataclass(frozen=True)
class ThresholdRows(Statistic[Tensor]):
    """Counts the rows that set the thresholds, [classes], or [1] in regression.

    A group counts once in each class that it has.
    """

    row_set = "thresholds"

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(len(network.schema.classes) or 1, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        network, encoded = worker.get_network(), worker.get_encoded()
        classes = network.schema.task.class_of(encoded.targets(encoded.independent[worker.name]))
        return classes.bincount(minlength=len(self.zero(network)))

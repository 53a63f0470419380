"""The held-out answers and their errors by predicted class and confidence, from which `max_error` is kept."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from feduq.calibration.error_bound import THRESHOLDS
from feduq.federation.queries import WorkerData, add
from feduq.inference.calibration_sums import answer_counts
from feduq.models.network import Network
from feduq.statistics.calibrated_statistic import CalibratedStatistic


@dataclass(frozen=True)
class AnswerCounts(CalibratedStatistic[Tensor]):
    """Counts the familiar answers that reach each confidence, and the wrong ones: [2, classes, thresholds]."""

    row_set = "thresholds"

    max_error: float

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(2, len(network.schema.classes), THRESHOLDS, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        task = worker.get_network().schema.task
        return reduce(add, (answer_counts(task, *own, self.calibrated, self.max_error) for own in self.batches(worker)))

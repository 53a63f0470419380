"""Histograms of the held-out rows' conformal scores and distances, from which the thresholds are set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor

from feduq.calibration.promises import Histograms, Promises
from feduq.calibration.scaling import Scaling
from feduq.calibration.subgroups import Subgrouping
from feduq.federation.queries import WorkerData, add
from feduq.inference.calibration_sums import score_histograms
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.statistics.calibrated_statistic import CalibratedStatistic


@dataclass(frozen=True)
class ScoreHistograms(CalibratedStatistic[Histograms]):
    """Counts the conformal scores under `scaling`, and the log-distances, of the rows that set the thresholds."""

    row_set = "thresholds"

    scaling: Scaling
    promises: Promises

    @property
    def subgroups(self) -> Sequence[Subgrouping]:
        return self.promises.subgroups

    def zero(self, network: Network) -> Histograms:
        return self._of(network, self.no_outputs(network), torch.zeros(0, dtype=torch.int64))

    def compute(self, worker: WorkerData) -> Histograms:
        total = reduce(add, (self._of(worker.get_network(), *batch) for batch in self.batches(worker)))
        return replace(total, withheld=len(worker.get_encoded().thresholds[worker.name]) - len(worker.places))

    def _of(self, network: Network, outputs: ModelOutputs, targets: Tensor) -> Histograms:
        return score_histograms(network.schema.task, outputs, targets, self.calibrated, self.scaling, self.promises)

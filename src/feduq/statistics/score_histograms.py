"""Histograms of the held-out rows' conformal scores and distances, from which the thresholds are set."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.promises import Histograms, Promises
from feduq.calibration.scaling import Scaling
from feduq.calibration.subgroups import Subgrouping, memberships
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
        network, few = worker.get_network(), self._too_small(worker)
        total = self.zero(network)
        withheld = len(worker.get_encoded().thresholds[worker.name]) - len(worker.places)
        for outputs, targets in self.batches(worker):
            hidden = np.isin(outputs.subgroups, few)
            total = add(
                total, self._of(network, replace(outputs, subgroups=np.where(hidden, -1, outputs.subgroups)), targets)
            )
            withheld += int(hidden.any(1).sum())
        return replace(total, withheld=withheld)

    def _too_small(self, worker: WorkerData) -> list[int]:
        """Return the subgroups that have too few of a site's rows. A score in one would all but name its row."""
        if not self.subgroups or worker.min_rows == 1:
            return []
        counts = np.bincount(memberships(self.subgroups, worker.rows.x).ravel()).tolist()
        return [number for number, rows in enumerate(counts) if not worker.may_share(rows, "the scores of subgroups")]

    def _of(self, network: Network, outputs: ModelOutputs, targets: Tensor) -> Histograms:
        return score_histograms(network.schema.task, outputs, targets, self.calibrated, self.scaling, self.promises)

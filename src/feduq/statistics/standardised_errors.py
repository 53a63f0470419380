"""The size of a regression's held-out errors beside its predicted standard deviations, which are stretched to match."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.calibration.scaling import Scaling
from feduq.federation.queries import Statistic, WorkerData
from feduq.models.network import Network
from feduq.models.posterior import Posterior

_FARTHEST = 6.0  # predicted standard deviations, so that a mistyped target counts for little


@dataclass(frozen=True)
class StandardisedErrors(Statistic[Tensor]):
    """Counts held-out rows, and sums their squared errors in units of the predicted variance: [2]."""

    row_set = "temperature"

    posterior: Posterior

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(2, dtype=torch.float64)

    def compute(self, worker: WorkerData) -> Tensor:
        sampler = worker.sampler(self.posterior)
        network, sums = sampler.network, self.zero(sampler.network)
        for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once):
            errors = network.schema.task.conformal_scores(network.link(sampler(x)), y.cpu(), Scaling()).exp()
            sums += sums.new_tensor([len(y), errors.nan_to_num(_FARTHEST).clamp(max=_FARTHEST).square().sum()])
        return sums

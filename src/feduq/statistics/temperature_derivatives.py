"""The derivatives of the held-out loss in the inverse temperature, from which the temperature is found."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.calibration.temperature import GRID, derivatives
from feduq.federation.queries import Statistic, WorkerData
from feduq.models.network import Network
from feduq.models.posterior import Posterior


@dataclass(frozen=True)
class TemperatureDerivatives(Statistic[Tensor]):
    """Sums the held-out loss's first and second derivative at each point of the grid, [2, grid]."""

    row_set = "temperature"

    posterior: Posterior

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(2, len(GRID), dtype=torch.float64)

    def compute(self, worker: WorkerData) -> Tensor:
        sampler = worker.sampler(self.posterior)
        batches = worker.get_encoded().batches(worker.places, sampler.rows_at_once)
        parts = (derivatives(sampler.network.link(sampler(x)).mean(0), y.cpu()) for x, y in batches)
        return sum(parts, self.zero(sampler.network))

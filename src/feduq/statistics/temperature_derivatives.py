"""The derivatives of the held-out loss in the inverse temperature, from which the temperature is found."""

from dataclasses import dataclass
from functools import reduce

import torch

from feduq.calibration.scaling import Scaling
from feduq.calibration.temperature import GRID, TemperatureSums, derivatives
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior


@dataclass(frozen=True)
class TemperatureDerivatives(Statistic[TemperatureSums]):
    """Sums the held-out loss's derivatives at each point of the grid, for a temperature on top of `scaling`."""

    row_set = "temperature"

    posterior: Posterior
    scaling: Scaling

    def zero(self, network: Network) -> TemperatureSums:
        return TemperatureSums(GRID.new_zeros(2, len(GRID)), torch.zeros((), dtype=torch.float64), 0)

    def compute(self, worker: WorkerData) -> TemperatureSums:
        sampler = worker.sampler(self.posterior)
        batches = worker.get_encoded().batches(worker.places, sampler.rows_at_once)
        parts = (
            derivatives(self.scaling.logits(sampler.network.link(sampler(x)).mean(0)), y.cpu()) for x, y in batches
        )
        return reduce(add, parts, self.zero(sampler.network))

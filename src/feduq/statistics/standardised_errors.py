"""The size of a regression's held-out errors beside its predicted standard deviations, which are stretched to match."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.calibration.scaling import Scaling
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior

_FARTHEST = 6.0  # predicted standard deviations, so that a mistyped target counts for little


@dataclass(frozen=True)
class ErrorSums:
    """A number of rows, and the sum of their squared errors in units of the predicted variance."""

    rows: int
    squares: Tensor

    def __post_init__(self) -> None:
        """Raise ValueError for a sum that no rows can have, so that a site's reply is rejected."""
        if not ((self.squares >= 0) & (self.squares <= _FARTHEST**2 * self.rows)).all():
            raise ValueError("a sum of squared errors is out of range")


@dataclass(frozen=True)
class StandardisedErrors(Statistic[ErrorSums]):
    """Sums the squared standardised errors of the held-out rows."""

    row_set = "temperature"

    posterior: Posterior

    def zero(self, network: Network) -> ErrorSums:
        return ErrorSums(0, torch.zeros((), dtype=torch.float64))

    def compute(self, worker: WorkerData) -> ErrorSums:
        sampler = worker.sampler(self.posterior)
        network, sums = sampler.network, self.zero(sampler.network)
        for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once):
            errors = network.schema.task.conformal_scores(network.link(sampler(x)), y.cpu(), Scaling()).exp()
            sums = add(sums, ErrorSums(len(y), errors.nan_to_num(_FARTHEST).clamp(max=_FARTHEST).square().sum()))
        return sums

"""The held-out log loss with its derivatives, from which a slope and a bias for each class are found."""

from dataclasses import dataclass
from functools import reduce

import torch

from feduq.calibration.recalibration import LogLoss, log_loss
from feduq.calibration.scaling import Scaling
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior


@dataclass(frozen=True)
class LogLossDerivatives(Statistic[LogLoss]):
    """Sums the loss of all held-out rows under a scaling, for one step of Newton's method."""

    row_set = "held_out"

    posterior: Posterior
    scaling: Scaling
    weights: tuple[float, ...] = ()  # of each class's rows

    def zero(self, network: Network) -> LogLoss:
        return log_loss(torch.zeros(0, network.schema.task.outputs).double(), torch.zeros(0, dtype=torch.int64))

    def compute(self, worker: WorkerData) -> LogLoss:
        sampler = worker.sampler(self.posterior)
        parts = (
            log_loss(self.scaling.logits(sampler.network.link(sampler(x)).mean(0)), y.cpu(), self.weights)
            for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once)
        )
        return reduce(add, parts, self.zero(sampler.network))

"""The spread of the targets within the workers, from which their skew is measured."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.federation.queries import Statistic, WorkerData
from feduq.statistics.moments import MomentSums
from feduq.tasks.registry import AnyTask

_FARTHEST = 4.0  # standard deviations of a numeric target, so that a wild one cannot make the sum


@dataclass(frozen=True)
class SpreadSums:
    """The sums from which the variance within the workers follows, and for a quantity also that of all rows."""

    within: Tensor  # the squared offsets from each worker's own mean
    freedom: int
    moments: MomentSums  # of a quantity

    def __post_init__(self) -> None:
        """Raise ValueError for sums that no rows can have, so that a site's reply is rejected."""
        if (self.within < 0).any() or self.freedom < 0:
            raise ValueError("a sum of squares or a count is negative")


@dataclass(frozen=True)
class TargetSpread(Statistic[SpreadSums]):
    """Sums the spread of the encoded targets within each worker. A class counts as its one-hot vector.

    Unlike other statistics, the sum depends on who holds which rows.
    """

    task: AnyTask

    def zero(self, network: None) -> SpreadSums:
        return SpreadSums(torch.zeros((), dtype=torch.float64), 0, MomentSums.of(np.zeros((0, 1)), ()))

    def compute(self, worker: WorkerData) -> SpreadSums:
        targets, nothing = self.task.encode(worker.rows.labels).numpy(), self.zero(None)
        if not len(targets):
            return nothing
        if self.task.classes:
            variance = 1 - np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
            moments = nothing.moments
        else:
            values = targets.astype(float).clip(-_FARTHEST, _FARTHEST)
            variance, moments = values.var(), MomentSums.of(values[:, None], ())
        return SpreadSums(
            torch.tensor(len(targets) * max(0.0, variance), dtype=torch.float64), len(targets) - 1, moments
        )

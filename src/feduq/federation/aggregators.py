"""The aggregators, which combine the workers' updates of one member."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from feduq.errors import FeduqError, calling_user_code


class Aggregator(Protocol):
    """Combines the deltas of one member in one round. A new one is made for each member and round."""

    # A robust aggregator withstands workers that lie. It counts all workers the same, since row counts can be lies too.
    robust: bool

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        """Take the deltas [W, P] of some more workers, who count by `weights` [W]."""

    def result(self) -> Tensor:
        """Return the combined delta, [P]."""


class Mean:
    """The aggregator that takes the weighted mean of the deltas."""

    robust = False
    _weight, _sum = 0.0, torch.zeros(())

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        self._weight += float(weights.sum())
        self._sum = self._sum + weights @ deltas

    def result(self) -> Tensor:
        return self._sum / self._weight


@dataclass
class TrimmedMean:
    """The aggregator that cuts off each weight's largest and smallest deltas, and takes the mean of the rest.

    It holds all deltas until `result`, and counts all workers the same.
    """

    share: float  # of the workers that is cut off at each end. With 0.5, the median is left
    robust: bool = True
    _deltas: list[Tensor] = field(default_factory=list)

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        self._deltas.append(deltas)

    def result(self) -> Tensor:
        deltas = torch.cat(self._deltas)
        cut = min((len(deltas) - 1) // 2, max(1, int(self.share * len(deltas))))
        # numpy sorts short rows several times as fast as torch does.
        middle = np.sort(deltas.cpu().numpy(), axis=0)[cut : len(deltas) - cut]
        return torch.from_numpy(middle).mean(0).to(deltas.device)


AggregatorFunction = Callable[[Tensor, Tensor], Tensor]  # from deltas [W, P] and weights [W] to one delta [P]


@dataclass
class UserAggregator:
    """The aggregator that calls the user's function, and checks the delta that it gives.

    The function gets the workers in name order, whichever engine ran them, and weights that sum to 1.
    """

    function: AggregatorFunction
    robust: bool = False
    _updates: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        self._updates += zip(workers, weights, deltas, strict=True)

    def result(self) -> Tensor:
        _, weights, deltas = zip(*sorted(self._updates, key=lambda update: update[0]), strict=True)
        shares, updates = torch.stack(weights), torch.stack(deltas)
        given = f"updates {list(updates.shape)} and weights {list(shares.shape)}"
        with calling_user_code(f"The aggregator failed on {given}"):
            delta = torch.as_tensor(self.function(updates, shares / shares.sum())).detach().to(updates)
        if delta.shape != updates.shape[1:]:
            raise FeduqError(f"The aggregator must give [{updates.shape[1]}] for {given}, not {list(delta.shape)}.")
        if not delta.isfinite().all():
            raise FeduqError(f"The aggregator gave NaN or infinity for {given}, which were finite.")
        return delta


AGGREGATORS: dict[str, Callable[[], Aggregator]] = {
    "mean": Mean,
    "median": partial(TrimmedMean, 0.5),
    "trimmed-mean": partial(TrimmedMean, 0.25),
}

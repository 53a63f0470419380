"""The user's own aggregator: a function of all of a member's updates in a round."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from feduq.errors import FeduqError, calling_user_code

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

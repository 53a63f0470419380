"""The interface of an aggregator. W counts workers, and P a member's trainable weights and float buffers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Aggregator(Protocol):
    """Combines the deltas of one member in one round. A new one is made for each member and round."""

    # A robust aggregator withstands workers that lie. It counts all workers the same, since row counts can be lies too.
    robust: bool

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        """Take the deltas [W, P] of some more workers, who count by `weights` [W]."""

    def result(self) -> Tensor:
        """Return the combined delta, [P]."""

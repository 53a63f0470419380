"""The interface of a server optimiser. It takes minus the combined delta as its gradient."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class ServerOptimizer(NamedTuple):
    """A server optimiser: the direction in which it moves the weights, and its default rate."""

    # Maps the delta [trainable] and the member's state to the change of the weights at a rate of 1. It puts its new
    # state into the dict, which is empty in the first round and which a checkpoint holds.
    direction: Callable[[Tensor, dict[str, Tensor]], Tensor]
    default_lr: float

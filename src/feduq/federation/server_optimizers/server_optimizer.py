"""The interface of a server optimiser. It takes minus the combined delta as its gradient."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

Shapes = Sequence[tuple[int, ...]]  # of the trainable tensors, in the order in which a delta holds them


class ServerOptimizer(NamedTuple):
    """A server optimiser: the direction in which it moves the weights, and its default rate."""

    # Maps the delta [trainable], the member's state and the shapes to the change of the weights at a rate of 1. It puts
    # its new state into the dict, which is empty in the first round and which a checkpoint holds.
    direction: Callable[[Tensor, dict[str, Tensor], Shapes], Tensor]
    default_lr: float
    # The workers go only part of the way, and it lengthens their steps by its rate. So their default rate is divided
    # by that, and multiplied by it again in a run without a server step.
    extrapolates: bool = False

"""What an engine is asked to do, and what it gives back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from feduq.data.rows import Array, Index
from feduq.errors import FeduqError
from feduq.federation.protocol import Assignment, LocalTraining
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.worker.augmentation import draw_moves

Momentum = dict[str, Tensor]  # an optimiser between rounds, under names of the engine's own
Loss = Callable[[Tensor, Tensor], Tensor]
OptimizerFactory = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


@dataclass(frozen=True)
class UserCode:
    """The user's own code, which only a simulation can run."""

    loss: Loss | None = None
    optimizer: OptimizerFactory | None = None


class WorkItem(NamedTuple):
    assignment: Assignment
    start: State
    momentum: Momentum | None
    rows: Index  # the places in the pool of all steps' rows, end to end
    batch_sizes: Index  # [steps] rows in each step
    seed: int  # for dropout and other noise in the model
    expected: float = 0.0  # rows in a private step, on average

    def moves(self) -> Array:
        """The augmentation of each of `rows`, which is the same on both engines."""
        return draw_moves(len(self.rows), self.seed, "augment")


@dataclass(frozen=True)
class WorkResult:
    items: Sequence[WorkItem]
    loss: Tensor  # [tasks]
    state: State  # [tasks]; with moments, the trainable part is their mean
    variance: Tensor | None  # [tasks, trainable]
    momentum: Sequence[Momentum]  # empty unless the plan keeps it


class Engine(Protocol):
    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        """Do every task once, some at a time."""


def row_losses(own: Loss | None, plan: LocalTraining, network: Network) -> Loss:
    """The function from [N, outputs] and [N] targets to each row's loss."""
    weights = None if plan.class_weights is None else torch.tensor(plan.class_weights, device=network.device)

    def losses(outputs: Tensor, y: Tensor) -> Tensor:
        values = (own or network.schema.task.loss)(outputs, y)
        if not isinstance(values, Tensor) or values.shape != y.shape:
            raise FeduqError('loss must return one value for each row. With torch\'s own, pass reduction="none".')
        return values if weights is None else values * weights[y]

    return losses

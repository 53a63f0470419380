"""The interface of an engine, which trains work items, and the loss and running moments that all engines use."""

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
    hooks_rounds: bool = False  # `on_round` runs between the rounds, and may change what the user's model reads


class WorkItem(NamedTuple):
    """All that an engine needs to train one assignment: its starting state, and the rows of each step."""

    assignment: Assignment
    start: State
    momentum: Momentum | None
    rows: Index  # the rows of all steps, end to end, as indices into the encoded rows
    batch_sizes: Index  # [steps] rows in each step
    seed: int  # for dropout and other noise in the model
    expected: float = 0.0  # rows in a private step, on average

    def moves(self) -> Array:
        """Draw the augmentation of each of `rows`, as [rows, 5]. It is the same on every engine."""
        return draw_moves(len(self.rows), self.seed, "augment")


@dataclass(frozen=True)
class WorkResult:
    """The outcome of training some work items. Each tensor has one row for each item."""

    items: Sequence[WorkItem]
    loss: Tensor  # [items]
    state: State  # [items]; with moments, the trainable part is their mean
    variance: Tensor | None  # [items, trainable]
    momentum: Sequence[Momentum]  # empty unless the plan keeps it

    @staticmethod
    def join(results: Sequence["WorkResult"]) -> "WorkResult":
        """Return the outcomes of several results' items as one result."""
        if len(results) == 1:
            return results[0]
        states, variances = (
            [own.state for own in results],
            [own.variance for own in results if own.variance is not None],
        )
        return WorkResult(
            [item for own in results for item in own.items],
            torch.cat([own.loss for own in results]),
            State(torch.cat([state.floats for state in states]), torch.cat([state.integers for state in states])),
            torch.cat(variances) if variances else None,
            [momentum for own in results for momentum in own.momentum],
        )


class Engine(Protocol):
    """A way to do local training, such as one worker after another or many side by side."""

    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        """Train every work item once, and yield the results some items at a time, in any order."""


def row_losses(own: Loss | None, plan: LocalTraining, network: Network) -> Loss:
    """Return the function from outputs [N, outputs] and targets [N] to each row's loss [N].

    It is the user's `own` loss or else the task's, times the plan's class weights.
    """
    weights = None if plan.class_weights is None else torch.tensor(plan.class_weights, device=network.device)

    def losses(outputs: Tensor, y: Tensor) -> Tensor:
        values = (own or network.schema.task.loss)(outputs, y)
        if not isinstance(values, Tensor) or values.shape != y.shape[:1]:
            raise FeduqError('loss must return one value for each row. With torch\'s own, pass reduction="none".')
        return values if weights is None else values * weights[y]

    return losses


class Welford:
    """Keeps each worker's running mean and population variance, as [workers, weights], which SWAG needs."""

    def __init__(self, start: Tensor) -> None:
        self.mean, self._deviation = start.clone(), torch.zeros_like(start)
        self._count = start.new_zeros(len(start), 1)

    def add(self, values: Tensor) -> None:
        """Add one step's weights [active workers, weights]. The active workers are the first, and may become fewer."""
        rows = len(values)
        gap = values - self.mean[:rows]
        self.mean[:rows].addcdiv_(gap, self._count[:rows].add_(1))
        self._deviation[:rows].addcmul_(gap, values - self.mean[:rows])

    @property
    def variance(self) -> Tensor:
        return (self._deviation / self._count.clamp(min=1)).clamp_(min=0)

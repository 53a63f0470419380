"""What an engine is asked to do, and what it gives back."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from feduq.data.rows import Array, Index
from feduq.errors import FeduqError
from feduq.federation.protocol import Assignment, LocalTraining, TrainRequest
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.seeds import derive, secret_uniform, shuffled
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


def make_work_item(
    request: TrainRequest, assignment: Assignment, start: State, momentum: Momentum | None, rows: Index, pairs: bool
) -> WorkItem:
    """A worker walks through an endless row of shuffled epochs, and each round takes the next stretch.

    With `pairs`, a last batch of one row is left out of its epoch: BatchNorm cannot normalise it.
    """
    plan, key = request.plan, (request.seed, assignment.worker, assignment.member)
    size = plan.batch_size
    used = len(rows) - (pairs and len(rows) % size == 1)
    each = -(-used // size)  # steps an epoch
    steps = plan.epochs * each if plan.epochs else plan.steps or 0
    seed = derive(*key, "noise", request.round)
    if not used:
        return WorkItem(assignment, start, momentum, rows[:0], rows[:0], seed)
    first, end = request.round * steps, (request.round + 1) * steps
    stretches = []
    for epoch in range(first // each, -(-end // each)):
        order = shuffled(len(rows), *key, "order", epoch)[:used]
        stretches.append(order[max(0, first - epoch * each) * size : (end - epoch * each) * size])
    batch_sizes = _batch_sizes(used, size, first % each, steps)
    return WorkItem(
        assignment,
        start,
        momentum,
        rows[np.concatenate(stretches) if len(stretches) > 1 else stretches[0]],
        batch_sizes,
        seed,
    )


def private_work_item(
    plan: LocalTraining, assignment: Assignment, start: State, momentum: Momentum | None, rows: Index
) -> WorkItem:
    """Each step takes each row by a secret lot of its own."""
    assert plan.noise is not None
    steps = [rows[secret_uniform(len(rows)) < plan.noise.rate] for _ in range(plan.steps or 0)]
    batch_sizes = np.array([len(step) for step in steps], np.int64)
    places = np.concatenate([rows[:0], *steps])
    return WorkItem(assignment, start, momentum, places, batch_sizes, secrets.randbits(63), plan.noise.rate * len(rows))


@lru_cache(1024)
def _batch_sizes(rows: int, batch: int, first: int, steps: int) -> Index:
    each = -(-rows // batch)
    batch_sizes = np.full(steps, batch)
    batch_sizes[each - 1 - first :: each] = rows - (each - 1) * batch
    return batch_sizes


def row_losses(own: Loss | None, plan: LocalTraining, network: Network) -> Loss:
    """The function from [N, outputs] and [N] targets to each row's loss."""
    weights = None if plan.class_weights is None else torch.tensor(plan.class_weights, device=network.device)

    def losses(outputs: Tensor, y: Tensor) -> Tensor:
        values = (own or network.schema.task.loss)(outputs, y)
        if not isinstance(values, Tensor) or values.shape != y.shape:
            raise FeduqError('loss must return one value for each row. With torch\'s own, pass reduction="none".')
        return values if weights is None else values * weights[y]

    return losses

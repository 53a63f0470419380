"""Choosing the rows of each training step: by shuffled epochs, or by Poisson sampling for DP-SGD."""

import secrets
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from feduq.data.rows import Index
from feduq.federation.protocol import Assignment, LocalTraining, TrainRequest
from feduq.models.weight_layout import State
from feduq.secret_random import secret_uniform
from feduq.seeds import derive, shuffled
from feduq.worker.engine import Momentum, WorkItem


def make_work_item(
    request: TrainRequest,
    assignment: Assignment,
    start: State,
    momentum: Momentum | None,
    rows: Index,
    pairs: bool,
    shuffle: Callable[..., Index] = shuffled,
) -> WorkItem:
    """Make the work item of an assignment, with this round's batches out of the worker's `rows`.

    A worker walks through an endless sequence of shuffled epochs, and each round takes the next batches. With `pairs`,
    a last batch of one row is left out of its epoch: BatchNorm cannot normalise it. `shuffle` may be a cache of
    `shuffled`, since a large worker's epoch lasts many rounds.
    """
    plan, key = request.plan, (request.seed, assignment.worker, assignment.member)
    size = plan.batch_size
    used = len(rows) - (pairs and len(rows) % size == 1)
    steps_per_epoch = -(-used // size)
    steps = plan.epochs * steps_per_epoch if plan.epochs else plan.steps or 0
    seed = derive(*key, "noise", request.round)
    if not used:
        return WorkItem(assignment, start, momentum, rows[:0], rows[:0], seed)
    first, end = request.round * steps, (request.round + 1) * steps
    orders = []
    for epoch in range(first // steps_per_epoch, -(-end // steps_per_epoch)):
        order = shuffle(len(rows), *key, "order", epoch)[:used]
        orders.append(order[max(0, first - epoch * steps_per_epoch) * size : (end - epoch * steps_per_epoch) * size])
    batch_sizes = _batch_sizes(used, size, first % steps_per_epoch, steps)
    order = orders[0] if len(orders) == 1 else np.concatenate(orders)
    return WorkItem(assignment, start, momentum, rows[order], batch_sizes, seed)


def private_work_item(
    plan: LocalTraining, assignment: Assignment, start: State, momentum: Momentum | None, rows: Index, expected: float
) -> WorkItem:
    """Make a work item for DP-SGD by Poisson sampling: each step takes each row by a secret draw of its own.

    `expected` stands in for the number of `rows`, which is a secret.
    """
    assert plan.noise is not None
    steps = [rows[secret_uniform(len(rows)).numpy() < plan.noise.rate] for _ in range(plan.steps or 0)]
    batch_sizes = np.array([len(step) for step in steps], np.int64)
    places = np.concatenate([rows[:0], *steps])
    return WorkItem(assignment, start, momentum, places, batch_sizes, secrets.randbits(63), plan.noise.rate * expected)


@lru_cache(1024)
def _batch_sizes(rows: int, batch: int, first: int, steps: int) -> Index:
    """Return the rows in each of `steps` batches, from batch `first` of an epoch on. An epoch's last may be short."""
    steps_per_epoch = -(-rows // batch)
    batch_sizes = np.full(steps, batch)
    batch_sizes[steps_per_epoch - 1 - first :: steps_per_epoch] = rows - (steps_per_epoch - 1) * batch
    return batch_sizes

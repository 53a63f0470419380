"""Turning one round's updates into new members, through the transforms, an aggregator and the server optimiser."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import torch
from torch import Tensor

from feduq.federation.aggregators import Aggregator, Mean
from feduq.federation.protocol import EVERYONE, Assignment, TrainReply
from feduq.federation.server_optimizers import SERVER_SGD, ServerOptimizer, Shapes
from feduq.federation.update_transforms import DropNonFinite, Rebase, Transform
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Averaging:
    """The way in which a run combines updates: the workers' weights, the aggregator and the server optimiser."""

    weights: Mapping[str, float]  # by worker, in name order
    trainable: int  # weights at the front of a state
    aggregator: Callable[[], Aggregator] = Mean
    server_optimizer: ServerOptimizer = SERVER_SGD
    server_lr: float = 1.0
    shapes: Shapes = ()
    by_member: Mapping[int, Mapping[str, float]] | None = None  # in place of `weights`, where members have other rows

    def weight(self, own: Assignment) -> float:
        """Return an assignment's weight. A reply from everyone is the only one, so any weight does for it."""
        weights = self.by_member[own.member] if self.by_member else self.weights
        return 1.0 if own.worker == EVERYONE else weights[own.worker]

    def loss(self, losses: Sequence[tuple[Assignment, float]]) -> float:
        """Return a round's loss, from that of each assignment.

        It is the weighted mean, or with a robust aggregator the median, which withstands a liar as the weights do.
        """
        if not (finite := [(own, loss) for own, loss in losses if math.isfinite(loss)]):
            return math.inf
        assignments, values = zip(*finite, strict=True)
        return median(values) if self.aggregator().robust else fmean(values, list(map(self.weight, assignments)))


class RoundAverage:
    """Collects one round's replies, and makes the new members from them.

    Deltas are combined, so what no worker changed stays bit-identical. Integer buffers, such as BatchNorm's count of
    batches, take the largest value.
    """

    def __init__(self, members: Mapping[int, State], averaging: Averaging) -> None:
        self._members, self._averaging, self._robust = members, averaging, averaging.aggregator().robust
        self.screened = DropNonFinite(averaging.trainable)
        self._transforms: list[Transform] = [Rebase(members), self.screened]
        self.aggregators: dict[int, Aggregator] = {}  # of the members that got a sound update
        self._integers: dict[int, Tensor] = {}
        # For `_mixing`: the member that each update started from, and its weight.
        self._origins: dict[int, list[tuple[int, float]]] = {}
        self._variances, self._weights = averaging.aggregator() if self._robust else Mean(), list[float]()

    def add(self, reply: TrainReply) -> None:
        """Pass a reply's updates through the transforms, and on to the aggregators of their members."""
        for transform in self._transforms if reply.update else ():
            reply = transform(reply)
        rows: dict[int | None, list[int]] = {}
        for row, assignment in enumerate(reply.assignments):
            rows.setdefault(assignment.into, []).append(row)
        for member, part in zip(rows, map(reply.select, rows.values()), strict=True):
            if member is None or part.update is None:
                continue
            workers = [assignment.worker for assignment in part.assignments]
            weights = part.loss.new_tensor(
                [1.0 if self._robust else self._averaging.weight(own) for own in part.assignments]
            )
            self.aggregators.setdefault(member, self._averaging.aggregator()).add(workers, weights, part.update.floats)
            if self._averaging.server_optimizer.extrapolates:
                starts = (member if own.from_kept else own.member for own in part.assignments)
                self._origins.setdefault(member, []).extend(zip(starts, weights.tolist(), strict=True))
            largest = part.update.integers.amax(0)
            self._integers[member] = torch.maximum(self._integers.get(member, largest), largest)
            if part.variance is not None:
                self._variances.add(workers, weights**2, part.variance)
                self._weights += weights.tolist()

    def member(self, member: int) -> State:
        """Return the member plus its combined delta, without a server optimiser."""
        return self._moved(member, self.aggregators[member].result())

    def step(self, notes: dict[str, Tensor]) -> dict[int, State]:
        """Return the members that got an update, after the server optimiser's step. Its state is kept in `notes`.

        Buffers, such as BatchNorm's statistics, are no weights to optimise, and take their combined delta as it is.
        """
        how, members = self._averaging, {}
        for member, aggregator in self.aggregators.items():
            delta, prefix = aggregator.result(), f"server {member} "
            state = {name.removeprefix(prefix): value for name, value in notes.items() if name.startswith(prefix)}
            mixing = self._mixing(member) if how.server_optimizer.extrapolates else 0
            change = mixing + how.server_lr * how.server_optimizer.direction(
                delta[: how.trainable] - mixing, state, how.shapes
            )
            notes |= {prefix + name: value for name, value in state.items()}
            members[member] = self._moved(member, torch.cat([change, delta[how.trainable :]]))
        return members

    def _mixing(self, member: int) -> Tensor | float:
        """Return the part of a member's combined delta that is no training, but its distance to other members.

        It is there where workers start from one member and report to another, and must not be lengthened.
        """
        origins, trainable = self._origins[member], self._averaging.trainable
        own, total = self._members[member].floats[:trainable], sum(weight for _, weight in origins)
        return sum(
            (self._members[m].floats[:trainable] - own) * (weight / total) for m, weight in origins if m != member
        )

    def _moved(self, member: int, change: Tensor) -> State:
        old = self._members[member]
        return replace(old, floats=old.floats + change, integers=self._integers[member])

    def variance(self) -> Tensor:
        """Return the variance of the mean of independent workers, Σ aᵢ² σᵢ², in a round that trains one member."""
        return self._variances.result() * (sum(weight**2 for weight in self._weights) / sum(self._weights) ** 2)

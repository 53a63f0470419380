"""Combining the workers' uploads. The mean is taken as they arrive, and the robust aggregators hold them all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import fmean, median

import numpy as np
import torch
from torch import Tensor

from feduq.federation.protocol import TrainReply
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Averaging:
    weights: Mapping[str, float]  # by worker, in name order
    trainable: int  # weights at the front of a state
    aggregator: str = "mean"
    scales: Mapping[str, float] | None = None  # by worker, what makes the sizes of their updates comparable

    def loss(self, losses: Sequence[tuple[str, float]]) -> float:
        """Of a round, from each job's worker and loss. Where the weights withstand a liar, so does this."""
        finite = [(worker, loss) for worker, loss in losses if math.isfinite(loss)]
        if not finite:
            return math.inf
        workers, values = zip(*finite, strict=True)
        return fmean(values, [self.weights[name] for name in workers]) if self.aggregator == "mean" else median(values)


class Average:
    """One round's new members.

    Differences from the old member are combined, so what no worker changed stays bit-identical.
    Integer buffers, such as BatchNorm's count of batches, take the largest value.
    """

    def __init__(self, members: Mapping[int, State], averaging: Averaging) -> None:
        self._members, self._averaging = members, averaging
        self._parts: dict[int, _Mean | _Trimmed] = {}
        self._integers: dict[int, Tensor] = {}
        self.norms: dict[int, dict[str, float]] = {}  # by member and worker, the norm of each sound update
        self.left_out: dict[int, list[str]] = {}  # by member, the workers whose upload was not finite

    def add(self, reply: TrainReply) -> None:
        if reply.state is None:
            return
        places: dict[int, list[int]] = {}
        for place, assignment in enumerate(reply.assignments):
            assert assignment.into is not None
            places.setdefault(assignment.into, []).append(place)
        for member, rows in places.items():
            index = slice(None) if len(places) == 1 else rows
            variance = None if reply.variance is None else reply.variance[index]
            self._add(
                member, [reply.assignments[row].worker for row in rows], reply.state[index], reply.loss[index], variance
            )

    def member(self, member: int) -> State:
        floats, change = self._members[member].floats.clone(), self._parts[member].change()
        floats[: len(change)] += change
        return State(floats, self._integers[member])

    def members(self) -> dict[int, State]:
        """The members that got a sound upload."""
        return {member: self.member(member) for member in self._parts}

    def variance(self, member: int) -> Tensor:
        return self._parts[member].variance()

    def _add(self, member: int, workers: list[str], state: State, loss: Tensor, variance: Tensor | None) -> None:
        how, integers = self._averaging, state.integers
        change = state.floats - self._members[member].floats[: state.floats.shape[1]]
        rest = loss if change.shape[1] == how.trainable else loss + change[:, how.trainable :].norm(dim=1)
        rest = rest if variance is None else rest + variance.sum(1)
        # Zero times what is not finite is NaN.
        norms = torch.linalg.vector_norm(change[:, : how.trainable], dim=1).add_(rest, alpha=0).tolist()
        sound = list(map(math.isfinite, norms))
        if not all(sound):
            self.left_out.setdefault(member, []).extend(compress(workers, (not ok for ok in sound)))
            workers, norms = list(compress(workers, sound)), list(compress(norms, sound))
            change, integers, variance = change[sound], integers[sound], None if variance is None else variance[sound]
        if not workers:
            return
        if how.scales:
            norms = [size * how.scales[worker] for worker, size in zip(workers, norms, strict=True)]
        self.norms.setdefault(member, {}).update(zip(workers, norms, strict=True))
        if member not in self._parts:
            self._parts[member] = _Mean() if how.aggregator == "mean" else _Trimmed(how.aggregator == "median")
        self._parts[member].add(change.new_tensor([how.weights[worker] for worker in workers]), change, variance)
        before, largest = self._integers.get(member), integers.amax(0)
        self._integers[member] = largest if before is None else torch.maximum(before, largest)


class _Mean:
    _weight = 0.0
    _change = _variance = torch.zeros(())

    def add(self, weights: Tensor, change: Tensor, variance: Tensor | None) -> None:
        self._weight += float(weights.sum())
        self._change = self._change + weights @ change
        if variance is not None:
            self._variance = self._variance + weights**2 @ variance

    def change(self) -> Tensor:
        return self._change / self._weight

    def variance(self) -> Tensor:
        """That of the weighted mean of independent workers: Σ aᵢ² σᵢ²."""
        return self._variance / self._weight**2


class _Trimmed:
    """For each weight, the mean of the middle values (Yin et al.). All count the same, since sizes can be lies."""

    def __init__(self, median: bool) -> None:
        self._median = median
        self._changes: list[Tensor] = []
        self._variances: list[Tensor] = []

    def add(self, weights: Tensor, change: Tensor, variance: Tensor | None) -> None:
        self._changes.append(change)
        self._variances += [] if variance is None else [variance]

    def change(self) -> Tensor:
        return self._middle(self._changes)

    def variance(self) -> Tensor:
        return self._middle(self._variances) / sum(map(len, self._variances))

    def _middle(self, parts: list[Tensor]) -> Tensor:
        count = sum(map(len, parts))
        cut = (count - 1) // 2
        cut = cut if self._median else min(cut, max(1, count // 4))
        # numpy sorts short rows several times as fast as torch does.
        values = np.sort(torch.cat(parts).cpu().numpy(), axis=0)[cut : count - cut]
        return torch.from_numpy(values).mean(0).to(parts[0].device)

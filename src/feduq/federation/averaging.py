"""The weighted mean of the workers' uploads, taken as they arrive."""

from collections.abc import Mapping

import torch
from torch import Tensor

from feduq.federation.protocol import TrainReply
from feduq.models.layout import State


class Average:
    """One round's new members.

    Differences from the old member are summed, so what no worker changed stays bit-identical.
    Integer buffers, such as BatchNorm's count of batches, take the largest value.
    """

    def __init__(self, members: Mapping[int, State], weights: Mapping[str, float]) -> None:
        self._members, self._weights = members, weights
        self._sums: dict[int, _Sums] = {}
        self.left_out: list[str] = []  # workers whose upload was not finite

    def add(self, reply: TrainReply) -> None:
        if reply.state is None:
            return
        places: dict[int, list[int]] = {}
        for place, job in enumerate(reply.jobs):
            assert job.into is not None
            places.setdefault(job.into, []).append(place)
        for member, rows in places.items():
            index = slice(None) if len(places) == 1 else rows
            state = reply.state[index]
            variance = None if reply.variance is None else reply.variance[index]
            change = state.floats - self._members[member].floats[: state.floats.shape[1]]
            workers = [reply.jobs[row].worker for row in rows]
            weights = change.new_tensor([self._weights[worker] for worker in workers])
            sound = torch.linalg.vector_norm(change, dim=1).isfinite() & reply.loss[index].isfinite()
            if variance is not None:
                sound &= variance.sum(1).isfinite()
            integers = state.integers
            if not sound.all():
                self.left_out += [worker for worker, ok in zip(workers, sound.tolist(), strict=True) if not ok]
                weights, change, integers = weights[sound], change[sound], integers[sound]
                variance = None if variance is None else variance[sound]
            if len(weights):
                self._sums.setdefault(member, _Sums()).add(weights, change, integers, variance)

    def members(self) -> dict[int, State]:
        """The members that got a sound upload."""
        result = {}
        for member, sums in self._sums.items():
            floats = self._members[member].floats.clone()
            floats[: len(sums.change)] += sums.change / sums.weight
            result[member] = State(floats, sums.integers)
        return result

    def variance(self, member: int) -> Tensor:
        """The variance of the weighted mean of independent workers: Σ aᵢ² σᵢ²."""
        sums = self._sums[member]
        return sums.variance / sums.weight**2


class _Sums:
    weight = 0.0
    change = variance = torch.zeros(())
    integers: Tensor

    def add(self, weights: Tensor, change: Tensor, integers: Tensor, variance: Tensor | None) -> None:
        largest = integers.amax(0)
        self.integers = torch.maximum(self.integers, largest) if self.weight else largest
        self.weight += float(weights.sum())
        self.change = self.change + weights @ change
        if variance is not None:
            self.variance = self.variance + weights**2 @ variance

"""What is done with the workers' updates before they are combined, and the finding of those that stand out."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median

import torch

from feduq.errors import listing
from feduq.federation.protocol import Assignment, TrainReply
from feduq.models.weight_layout import State

Transform = Callable[[TrainReply], TrainReply]  # takes and gives a reply that has an update


@dataclass(frozen=True)
class Rebase:
    """Makes each update a delta from the member that it is averaged into, where the worker began elsewhere."""

    members: Mapping[int, State]

    def __call__(self, reply: TrainReply) -> TrainReply:
        for row, (_, member, into, from_kept, _) in enumerate(reply.assignments):
            if reply.update and into is not None and (from_kept or member != into):
                reply.update.floats[row] += (0 if from_kept else self.members[member].floats) - self.members[
                    into
                ].floats
        return reply


@dataclass(frozen=True)
class DropNonFinite:
    """Leaves out the updates that hold NaN or infinity, and notes the norms of the others."""

    trainable: int  # weights at the front of an update
    norms: dict[Assignment, float] = field(default_factory=dict)  # of the sound updates' trainable weights
    dropped: list[Assignment] = field(default_factory=list)

    def __call__(self, reply: TrainReply) -> TrainReply:
        assert reply.update is not None
        deltas = reply.update.floats
        rest = (
            reply.loss + deltas[:, self.trainable :].sum(1) + (0 if reply.variance is None else reply.variance.sum(1))
        )
        # Zero times what is not finite is NaN.
        norms = torch.linalg.vector_norm(deltas[:, : self.trainable], dim=1).add_(rest, alpha=0).tolist()
        sound = [row for row, norm in enumerate(norms) if math.isfinite(norm)]
        self.norms.update((reply.assignments[row], norms[row]) for row in sound)
        self.dropped.extend(assignment for assignment in reply.assignments if assignment not in self.norms)
        return reply.select(sound)


_FACTOR = 2.5
_LEAST = 3  # updates in a round, for one of them to be typical

# By worker: the sum of the log of its update's size over the median's, and their number.
UpdateNorms = dict[str, list[float]]


def record_norms(totals: UpdateNorms, norms: Iterable[tuple[str, float]]) -> None:
    """Add one round's updates, each a worker and a norm, to the run's totals."""
    if len(pairs := [pair for pair in norms if pair[1] > 0]) >= _LEAST:
        typical = median(norm for _, norm in pairs)
        for worker, norm in pairs:
            sums = totals.setdefault(worker, [0.0, 0])
            sums[0] += math.log(norm / typical)
            sums[1] += 1


def find_outliers(norms: UpdateNorms) -> dict[str, float]:
    """Return the workers that stand out, each with the geometric mean of its updates' norms over the median norm."""
    factors = {worker: math.exp(total / count) for worker, (total, count) in sorted(norms.items())}
    return {worker: factor for worker, factor in factors.items() if factor > _FACTOR}


def describe_outliers(factors: Mapping[str, float]) -> str:
    """Return a sentence that names the workers that stand out, and says by how much."""
    low, high = (f"{end(factors.values()):.1f}" for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    return f"The updates of {listing(factors, 20)} stand out: they are {span} times as large as the typical one."

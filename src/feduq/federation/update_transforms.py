"""The first link of the chain that updates pass: transforms, then an aggregator, then a server optimiser."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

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

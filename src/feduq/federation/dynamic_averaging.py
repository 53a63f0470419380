"""Dynamic averaging (Kamp et al.): weights travel only when the workers have drifted apart.

A worker uploads when it is further than the threshold from the reference, the last average of all workers. The
coordinator averages those, and fetches others until that average is back within the threshold. After as many
violations as there are workers, it averages all. Only those that were averaged download in the next round.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from feduq.federation.averaging import Average, Averaging
from feduq.federation.protocol import Assignment, TrainReply, TrainRequest, Workers
from feduq.models.weight_layout import State
from feduq.seeds import stream


class DynamicRound:
    """What outlasts the round is in the run's `notes`, so that a checkpoint holds it."""

    def __init__(
        self, members: Mapping[int, State], notes: dict[str, Tensor], averaging: Averaging, average: Average
    ) -> None:
        self._members, self._notes, self._averaging, self._average = members, notes, averaging, average

    def train(self, workers: Workers, request: TrainRequest) -> Iterator[TrainReply]:
        """The caller adds each reply to the average. Those that are fetched afterwards are added here."""
        assignments = [
            assignment for member in request.starts for assignment in self._assignments(member, request.assignments)
        ]
        starts = {
            assignment.member: request.starts[assignment.member]
            for assignment in assignments
            if not assignment.from_kept
        }
        present: dict[int, list[str]] = {member: [] for member in request.starts}
        for reply in workers.train(replace(request, starts=starts, assignments=tuple(assignments))):
            for assignment in reply.assignments:
                present[assignment.member].append(assignment.worker)
            yield reply
        for member, names in present.items() if request.optional else ():
            self._balance(workers, request, member, sorted(names))

    def _assignments(self, member: int, assignments: Sequence[Assignment]) -> list[Assignment]:
        weights, names = self._members[member].floats[: self._averaging.trainable], self._averaging.weights
        reference = self._notes.setdefault(f"reference {member}", weights)
        marks = self._notes.get(f"on their own {member}")
        own, full = set(() if marks is None else compress(names, marks.tolist())), weights.equal(reference)
        return [
            Assignment(
                assignment.worker, member, member, assignment.worker in own, full and assignment.worker not in own
            )
            for assignment in assignments
            if assignment.member == member
        ]

    def _balance(self, workers: Workers, request: TrainRequest, member: int, present: list[str]) -> None:
        average, notes = self._average, self._notes
        sent = {*average.norms.get(member, ()), *average.left_out.get(member, ())}
        rest = [name for name in present if name not in sent]
        rest = [rest[at] for at in stream(request.seed, "balance", member, request.round).permutation(len(rest))]
        violations = int(notes.get(f"violations {member}", 0)) + len(present) - len(rest)
        while rest and len(rest) < len(present) and (violations >= len(present) or self._is_far(member, request)):
            # Doubling keeps the exchanges few, since each takes time between real sites.
            count = len(rest) if violations >= len(present) else len(present) - len(rest)
            assignments, rest = (
                tuple(Assignment(name, member, member, True) for name in sorted(rest[:count])),
                rest[count:],
            )
            for reply in workers.train(replace(request, starts={}, assignments=assignments, fetch=True)):
                average.add(reply)
        if not rest and member in average.norms:
            notes[f"reference {member}"], violations = average.member(member).floats[: self._averaging.trainable], 0
        notes[f"violations {member}"] = torch.tensor(violations)
        # A site that was absent downloads too: it may have missed an average, or have nothing to go on from.
        own = set(rest)
        notes[f"on their own {member}"] = torch.tensor([name in own for name in self._averaging.weights])

    def _is_far(self, member: int, request: TrainRequest) -> bool:
        assert request.plan.sync_threshold is not None
        if member not in self._average.norms:
            return True
        reference = self._notes[f"reference {member}"]
        return has_drifted(self._average.member(member), reference, request.plan.sync_threshold)


def has_drifted(state: State, reference: Tensor, threshold: float) -> bool:
    """Over the trainable weights. Those that are not finite have."""
    return not float((state.floats[: len(reference)] - reference).square().sum()) <= threshold

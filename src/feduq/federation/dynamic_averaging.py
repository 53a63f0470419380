"""Dynamic averaging (Kamp et al.): weights travel only when the workers have drifted apart.

A worker uploads when it is further than the threshold from the reference, the last average of all workers. The
coordinator averages those, and fetches others until that average is back within the threshold. After as many
violations as there are workers, it averages all. Only those that were averaged download in the next round.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from feduq.federation.protocol import Assignment, LocalTraining, TrainReply, TrainRequest, Workers
from feduq.federation.round_average import Averaging, RoundAverage
from feduq.models.weight_layout import State
from feduq.seeds import stream


@dataclass(frozen=True)
class DynamicRound:
    """One round of dynamic averaging, which decides who downloads and whose weights are fetched."""

    notes: dict[str, Tensor]  # the run's, which hold what outlasts the round so that a checkpoint has it
    averaging: Averaging
    average: RoundAverage

    def train(self, workers: Workers, request: TrainRequest) -> Iterator[TrainReply]:
        """Run the round. The caller adds each reply to the average; those fetched afterwards are added here."""
        members = dict.fromkeys(assignment.member for assignment in request.assignments)
        assignments = tuple(own for member in members for own in self._assignments(member, request))
        present: dict[int, list[str]] = {member: [] for member in members}
        for reply in workers.train(replace(request, assignments=assignments)):
            for assignment in reply.assignments:
                present[assignment.member].append(assignment.worker)
            yield reply
        for member, names in present.items() if request.optional else ():
            self._balance(workers, request, member, sorted(names))

    def _assignments(self, member: int, request: TrainRequest) -> list[Assignment]:
        """Return a member's assignments. Workers that were left out of the last average go on from kept weights."""
        weights = request.starts[member].floats[: self.averaging.trainable]
        full = weights.equal(self.notes.setdefault(f"reference {member}", weights))
        marks = self.notes.get(f"on their own {member}")
        own = set(() if marks is None else compress(self.averaging.weights, marks.tolist()))
        names = [assignment.worker for assignment in request.assignments if assignment.member == member]
        return [Assignment(name, member, member, name in own, full and name not in own) for name in names]

    def _balance(self, workers: Workers, request: TrainRequest, member: int, present: list[str]) -> None:
        """Fetch more workers' weights until their average is near the reference, and note who stays on their own."""
        average, notes = self.average, self.notes
        sent = {own.worker for own in (*average.screened.norms, *average.screened.dropped) if own.member == member}
        rest = [name for name in present if name not in sent]
        rest = [rest[at] for at in stream(request.seed, "balance", member, request.round).permutation(len(rest))]
        violations = int(notes.get(f"violations {member}", 0)) + len(present) - len(rest)
        while rest and len(rest) < len(present) and (violations >= len(present) or self._is_far(member, request)):
            # Doubling keeps the exchanges few, since each takes time between real sites.
            count = len(rest) if violations >= len(present) else len(present) - len(rest)
            fetched, rest = tuple(Assignment(name, member, member, True) for name in sorted(rest[:count])), rest[count:]
            for reply in workers.train(replace(request, assignments=fetched, fetch=True)):
                average.add(reply)
        if not rest and member in average.aggregators:
            notes[f"reference {member}"], violations = average.member(member).floats[: self.averaging.trainable], 0
        notes[f"violations {member}"] = torch.tensor(violations)
        # A site that was absent downloads too: it may have missed an average, or have nothing to go on from.
        own = set(rest)
        notes[f"on their own {member}"] = torch.tensor([name in own for name in self.averaging.weights])

    def _is_far(self, member: int, request: TrainRequest) -> bool:
        """Return whether the member's average so far is past the threshold from the reference, or does not exist."""
        if member not in self.average.aggregators:
            return True
        return has_drifted(self.average.member(member), self.notes[f"reference {member}"], request.plan)


def has_drifted(state: State, reference: Tensor, plan: LocalTraining) -> bool:
    """Return whether the trainable weights are past the threshold from the reference, or not finite."""
    return not float((state.floats[: len(reference)] - reference).square().sum()) <= (plan.sync_threshold or 0)

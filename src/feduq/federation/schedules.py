"""The schedules: who trains which member in each round, and at what share of the learning rate."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count

from feduq.config.settings import TrainingSettings
from feduq.federation.protocol import Assignment
from feduq.seeds import stream

Schedule = Iterator[list[Assignment]]


@dataclass(frozen=True)
class Participants:
    """What a schedule is made from. Its constructor and its methods are internal.

    Attributes:
        workers: The names of the workers that have rows to train on, sorted.
        members: The setting `members`.
        rounds: The number of rounds that the schedule must yield.
        seed: The seed of this repeat, for a schedule that draws at random.
    """

    workers: tuple[str, ...]
    members: int
    rounds: int
    participation: float
    seed: int

    def present(self, among: Sequence[str], *key: int | str, least: int = 1) -> Sequence[str]:
        """Those who take part in one round."""
        wanted = max(least, round(self.participation * len(among)))
        if wanted >= len(among):
            return among
        drawn = stream(self.seed, "participation", *key).choice(len(among), wanted, replace=False)
        return [among[index] for index in sorted(drawn.tolist())]

    def groups(self, among: Sequence[str], number: int, *key: int | str) -> list[list[str]]:
        """Disjoint groups that cover everyone, and whose sizes differ by one at most."""
        rng = stream(self.seed, "groups", *key)
        order = rng.permutation(len(among))
        return [[among[i] for i in sorted(order[first::number])] for first in rng.permutation(number)]


def independent(
    participants: Participants, members: Sequence[int], able: Mapping[int, Collection[str]] | None = None
) -> Schedule:
    """Yield rounds in which every member is a federation of all workers, or of those that are `able` to train it."""
    among = {m: tuple(able[m]) if able else participants.workers for m in members}
    for r in count():
        yield [Assignment(worker, m, m) for m in members for worker in participants.present(among[m], m, r)]


def alone(participants: Participants) -> Schedule:
    """Yield rounds in which every worker trains a member of its own, and uploads it only in the last."""
    for r in count():
        last = r == participants.rounds - 1
        yield [
            Assignment(worker, m, m if last else None, from_kept=r > 0) for m, worker in enumerate(participants.workers)
        ]


def fixed_groups(participants: Participants) -> Schedule:
    """Yield rounds in which every member is a federation of its own group of workers."""
    members = participants.members
    groups = participants.groups(participants.workers, members)
    for r in count():
        yield [
            Assignment(worker, m, m) for m, group in enumerate(groups) for worker in participants.present(group, m, r)
        ]


def random_groups(participants: Participants) -> Schedule:
    """Yield rounds in which a worker trains the member that it last reported to, and reports to one drawn afresh."""
    members = participants.members
    last = {worker: m for m, group in enumerate(participants.groups(participants.workers, members)) for worker in group}
    for r in count():
        groups = participants.groups(participants.present(participants.workers, r, least=members), members, r)
        assignments = [Assignment(worker, last[worker], m) for m, group in enumerate(groups) for worker in group]
        last |= {worker: m for m, group in enumerate(groups) for worker in group}
        yield assignments


def rotating(participants: Participants) -> Schedule:
    """Yield rounds in which even groups pass the M members on, so that in M rounds every worker trains each once."""
    members = participants.members
    for turn in count():
        groups = participants.groups(participants.workers, members, "rotation", turn)
        for shift in range(members):
            present = set(participants.present(participants.workers, turn, shift))
            owners = {worker: (g + shift) % members for g, group in enumerate(groups) for worker in group}
            yield [Assignment(worker, member, member) for worker, member in owners.items() if worker in present]


def rate_factor(round_: int, rounds: int, schedule: str, warmup: float) -> float:
    """Return the share of the peak rate in a round, counted from 0. It is never 0, so no round is wasted."""
    rising = min(rounds, round(warmup * rounds if warmup < 1 else warmup))
    if round_ < rising:
        return (round_ + 1) / (rising + 1)
    done = (round_ - rising) / (rounds - rising)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def momentum_gain(momentum: float, steps: float) -> float:
    """Return how much further a steady gradient carries SGD in a step, on average, if its momentum starts at zero."""
    return (1 - momentum * (1 - momentum**steps) / (steps * (1 - momentum))) / (1 - momentum)


def momentum_factor(settings: TrainingSettings, steps: int) -> float:
    """Return the factor by which momentum lengthens a step, in a round of that many steps."""
    return 1 / (1 - settings.momentum) if settings.keep_momentum else momentum_gain(settings.momentum, steps)


def rounded(rate: float) -> float:
    """Round a rate to two significant digits."""
    return float(f"{rate:.2g}")

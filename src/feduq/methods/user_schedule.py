"""Checking the user's own schedule, and turning it into the assignments that the round loop runs."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from feduq.errors import FeduqError, calling_user_code
from feduq.federation.protocol import Assignment
from feduq.federation.schedules import Participants, Schedule
from feduq.seeds import seeded

UserSchedule = Callable[[Participants], Iterable[Iterable[tuple[str, int] | tuple[str, int, int]]]]


def checked_schedule(schedule: UserSchedule, one_member: str | None, participants: Participants) -> Schedule:
    """Yield the user's rounds, each checked when it is due. `participation` takes its share of a round's workers.

    `one_member` names the method's base if its posterior would ignore all members but the first.
    """
    with _calling(participants, "start"):
        rounds = iter(schedule(participants))
    for r in range(participants.rounds):
        with _calling(participants, r):
            if (given := next(rounds, None)) is None:
                raise FeduqError(f"The schedule ends after {r} of {participants.rounds} rounds.")
            assignments = [_assignment(item, participants) for item in given]
        if not assignments or len({own[:2] for own in assignments}) < len(assignments):
            problem = "has a worker train the same member twice" if assignments else "is empty"
            raise FeduqError(f"Round {r + 1} of the schedule {problem}.")
        if one_member and any(own.member or own.into for own in assignments):
            raise FeduqError(
                f"{one_member} draws around one member, so the schedule may train only member 0. "
                "To draw around several, give the method a posterior of your own."
            )
        present = set(participants.present(sorted({own.worker for own in assignments}), r))
        yield [own for own in assignments if own.worker in present]


@contextmanager
def _calling(participants: Participants, step: int | str) -> Iterator[None]:
    """Seed the global generators for a call into the user's schedule, and name the schedule if it fails.

    The seed gives a resumed run, and a private job's dry run, the same rounds.
    """
    with seeded(participants.seed, "schedule", step), calling_user_code("The schedule failed"):
        yield


def _assignment(item: Any, participants: Participants) -> Assignment:
    """Check one item of the user's schedule, and turn it into an assignment."""
    if not isinstance(item, tuple | list) or len(item) not in (2, 3):
        raise FeduqError(
            f"A schedule yields lists of (worker, member) or (worker, member, into), but one has {item!r:.60}."
        )
    if item[0] not in participants.workers:
        raise FeduqError(f"The schedule names the worker {item[0]!r:.60}, which is not among participants.workers.")
    member, into = operator.index(item[1]), operator.index(item[-1])
    if not 0 <= min(member, into) <= max(member, into) < participants.members:
        raise FeduqError(
            f"The schedule has {item!r:.80}, but members go from 0 to {participants.members - 1}. Set members."
        )
    return Assignment(str(item[0]), member, into)

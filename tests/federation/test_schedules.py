from collections import Counter
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from feduq.federation.schedules import (
    Participants,
    alone,
    fixed_groups,
    independent,
    random_groups,
    rate_factor,
    rotating,
)


def participants(workers, participation=1.0, seed=0, members=3):
    return Participants(tuple(f"w{n:02}" for n in range(workers)), members, 3, participation, seed)


@given(st.integers(1, 5), st.integers(0, 20), st.integers(0, 99), st.sampled_from([fixed_groups, random_groups]))
def test_groups_are_disjoint_and_even_and_cover_all_workers(members, more, seed, schedule):
    everyone = participants(members + more, seed=seed, members=members)
    for assignments in islice(schedule(everyone), 4):
        assert sorted(assignment.worker for assignment in assignments) == list(everyone.workers)
        sizes = Counter(assignment.into for assignment in assignments)
        assert len(sizes) == members
        assert max(sizes.values()) - min(sizes.values()) <= 1


def test_fixed_groups_stay_and_random_groups_change():
    assert all(a == b for a, b in pairwise(islice(fixed_groups(participants(12)), 4)))
    assert all(a != b for a, b in pairwise(islice(random_groups(participants(12)), 4)))


@pytest.mark.parametrize("participation", [1, 0.4])
def test_a_worker_starts_from_the_coordinator_that_it_last_reported_to(participation):
    last = {}
    for assignments in islice(random_groups(participants(12, participation)), 10):
        assert all(assignment.member == last.get(assignment.worker, assignment.member) for assignment in assignments)
        last |= {assignment.worker: assignment.into for assignment in assignments}


def test_participation_draws_that_share_afresh_each_round():
    rounds = [
        frozenset(assignment.worker for assignment in assignments)
        for assignments in islice(independent(participants(20, 0.25), [0]), 30)
    ]
    assert {len(present) for present in rounds} == {5}
    assert len(frozenset.union(*rounds)) == 20


@given(st.integers(1, 12), st.integers(1, 5))
def test_in_a_rotation_every_member_meets_every_worker_once(workers, members):
    rounds = list(islice(rotating(participants(workers, members=members)), 2 * members))
    assert {len(assignments) for assignments in rounds} == {workers}
    meetings = Counter((assignment.worker, assignment.into) for assignments in rounds for assignment in assignments)
    assert list(meetings.values()) == [2] * (workers * members)


def test_workers_alone_download_once_and_upload_once():
    assignments = [assignments[1] for assignments in islice(alone(participants(2)), 3)]
    assert [(assignment.from_kept, assignment.into) for assignment in assignments] == [
        (False, None),
        (True, None),
        (True, 1),
    ]


@pytest.mark.parametrize(
    ("schedule", "warmup", "expected"),
    [
        ("constant", 0, [1, 1, 1, 1]),
        ("linear", 0, [1, 0.75, 0.5, 0.25]),
        ("cosine", 0, [1, 0.853553, 0.5, 0.146447]),
        ("linear", 0.5, [1 / 3, 2 / 3, 1, 0.5]),
        ("constant", 1, [0.5, 1, 1, 1]),
    ],
)
def test_rate_schedules(schedule, warmup, expected):
    assert [rate_factor(r, 4, schedule, warmup) for r in range(4)] == pytest.approx(expected, abs=1e-6)

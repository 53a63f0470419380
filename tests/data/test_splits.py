import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import feduq
from feduq.data.rows import Rows
from feduq.data.splits import hold_back


def numbered(rows, classes=10):
    return np.arange(rows, dtype=float)[:, None], np.arange(rows) % classes


@given(st.integers(5, 40), st.sampled_from(["iid", "dirichlet:0.001", "dirichlet:3", "classes:2"]), st.integers(0, 99))
def test_every_row_is_used_once_and_no_worker_is_empty(workers, partition, seed):
    parts = feduq.partition(numbered(200), workers, partition, seed)
    assert len(parts) == workers
    assert all(len(x) and (x[:, 0] % 10 == y).all() for x, y in parts)
    assert sorted(np.concatenate([x[:, 0] for x, _ in parts])) == list(range(200))


def test_extreme_skew_among_many_workers_ends():
    parts = feduq.partition(numbered(1000), 100, "dirichlet:0.01")
    assert sorted(np.concatenate([x[:, 0] for x, _ in parts])) == list(range(1000))


def test_a_smaller_alpha_gives_more_skew():
    def top_share(alpha):
        parts = feduq.partition(numbered(5000), 10, f"dirichlet:{alpha}")
        return sum(np.bincount(y).max() for _, y in parts) / 5000

    assert top_share(1000) < 0.12 < 0.4 < top_share(0.05)


def test_by_class_gives_each_worker_that_many_classes():
    assert [len(set(y)) for _, y in feduq.partition(numbered(1000), 7, "classes:3")] == [3] * 7


def test_too_few_workers_for_the_classes_are_refused():
    with pytest.raises(feduq.FeduqError, match="between 4 and 10"):
        feduq.partition(numbered(100), 3, "classes:2")


@pytest.mark.parametrize("partition", ["iid", "dirichlet:0.5"])
def test_a_group_goes_to_one_worker(partition):
    parts = feduq.partition(numbered(120), 5, partition, group=np.arange(120) // 4)
    assert sum(len(set(x[:, 0] // 4)) for x, _ in parts) == 30


def test_a_group_that_spans_workers_is_held_back_whole():
    sets = [Rows("", *numbered(40), groups=np.arange(40) % 20) for _ in range(2)]
    first, second = hold_back(sets, 0.25, np.random.default_rng(0))
    assert first.sum() == 10
    assert (first == second).all()
    assert (first[:20] == first[20:]).all()


def test_tensors_stay_tensors():
    (x, y), _ = feduq.partition((torch.zeros(6, 2), torch.arange(6) % 2), 2)
    assert isinstance(x, torch.Tensor)
    assert isinstance(y, torch.Tensor)

"""The grid of held-out shares, and the bundles in which a pinned site's rows change sides."""

import numpy as np
import pytest

from feduq.data.holdout import bundled, on_grid


def test_a_share_is_rounded_up_to_the_grid_and_one_on_it_stays():
    assert [on_grid(share) for share in (0, 0.001, 0.11, 0.249, 0.97)] == [0, 0.05, 0.15, 0.25, 0.95]
    assert all(on_grid(step / 20) == step / 20 for step in range(20))


@pytest.mark.parametrize("seed", range(10))
def test_a_bundle_has_enough_rows_of_one_class_or_all_of_them(seed):
    rng = np.random.default_rng(seed)
    classes = rng.permutation([0] * 43 + [1] * 9 + [2] * 3)
    lots = bundled(rng.random(55), classes, 5, seed)
    found = sorted((*set(classes[lots == lot].tolist()), int((lots == lot).sum())) for lot in np.unique(lots))
    assert found == [(0, 5)] * 7 + [(0, 8), (1, 9), (2, 3)]


def test_a_group_stays_whole_in_its_bundle():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 30, 80)
    lots = bundled(rng.random(30)[groups], rng.integers(0, 2, 80), 5, 0)
    assert all(len(set(lots[groups == group])) == 1 for group in set(groups))
    assert np.unique(lots, return_counts=True)[1].min() >= 5


def test_every_row_is_held_out_with_the_chance_of_the_share():
    classes, rng = np.array([0] * 17 + [1] * 6 + [2] * 2), np.random.default_rng(0)
    held = np.mean([bundled(rng.random(25), classes, 5, seed) < 0.15 for seed in range(3000)], 0)
    np.testing.assert_allclose(held, 0.15, atol=4 * (0.15 * 0.85 / 3000) ** 0.5)

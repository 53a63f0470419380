import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, log_loss

from feduq import FeduqError, metrics

scores = st.lists(st.integers(-5, 5), min_size=1, max_size=30)


@pytest.mark.parametrize(("negatives", "positives", "expected"), [([98, 99], [100, 101], 1), ([0, 1], [1, 2], 0.875)])
def test_auroc_ranks_raw_scores_and_halves_ties(negatives, positives, expected):
    assert metrics.auroc(negatives, positives) == expected


@given(scores, scores)
def test_auroc_is_the_share_of_pairs_in_order(negatives, positives):
    pairs = [(p > n) + (p == n) / 2 for n in negatives for p in positives]
    assert metrics.auroc(negatives, positives) == pytest.approx(np.mean(pairs))


@given(scores, scores)
def test_fpr95_is_taken_at_the_highest_threshold_that_finds_enough(negatives, positives):
    threshold = max(t for t in positives if 100 * sum(p >= t for p in positives) >= 95 * len(positives))
    assert metrics.fpr95(negatives, positives) == pytest.approx(np.mean(np.array(negatives) >= threshold))


def test_aupr_averages_the_precision_at_each_positive():
    assert metrics.aupr([1, 3], [2, 4]) == pytest.approx((1 + 2 / 3) / 2)


def test_figures_without_positives_are_undefined():
    assert [f([1, 2], []) for f in (metrics.auroc, metrics.aupr, metrics.fpr95)] == [None] * 3


def test_uniform_over_ten_classes_has_nll_ln_10():
    assert metrics.nll(np.full((4, 10), 0.1), [0, 3, 5, 9]) == pytest.approx(math.log(10))


@given(st.integers(0, 1000), st.integers(1, 20))
def test_nll_brier_and_ece_match_references(seed, bins):
    rng = np.random.default_rng(seed)
    p, y = rng.dirichlet(np.ones(4), 50), rng.integers(0, 4, 50)
    assert metrics.nll(p, y) == pytest.approx(log_loss(y, p, labels=range(4)))
    assert metrics.brier(p, y) == pytest.approx(brier_score_loss(y, p, labels=range(4)))
    inside = [(p.max(1) > b / bins) & (p.max(1) <= (b + 1) / bins) for b in range(bins)]
    gaps = [abs((p.max(1) - (p.argmax(1) == y))[rows].sum()) for rows in inside]
    assert metrics.ece(p, y, bins) == pytest.approx(sum(gaps) / 50)


def test_full_confidence_falls_into_the_last_bin():
    assert metrics.ece([[1, 0], [1, 0]], [0, 1]) == 0.5


@pytest.mark.parametrize(("p", "y"), [([[0.5, 0.5]], [2]), ([[2.0, -1.0]], [0]), ([[0.5, 0.5]], [0, 1])])
def test_logits_and_stray_labels_are_refused(p, y):
    with pytest.raises(FeduqError):
        metrics.nll(p, y)

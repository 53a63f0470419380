"""The tests behind `monitor`, against scipy and against made-up rows whose truth is known."""

import numpy as np
import pytest
from scipy import stats

from feduq.monitoring.two_sample_tests import Moments, Shares


def changes(reference, values, level=0.01):
    return reference.changes(reference.sums(values, np.zeros(len(values), int), 1)[0], level)


def test_two_shares_are_compared_by_fishers_test_and_cohens_h():
    (change,) = Shares(["a", "b"], np.array([0.9, 0.1]), 400).changes(np.array([160, 40]), 0.01)
    assert change.p_value == pytest.approx(2 * stats.fisher_exact([[40, 160], [40, 360]], "greater").pvalue)
    assert change.size == pytest.approx(2 * np.arcsin(0.2**0.5) - 2 * np.arcsin(0.1**0.5))
    assert (change.drift, change.text) == (True, "b (10.0% → 20.0%)")


def test_many_rare_values_make_no_size_by_chance_but_a_wide_change_does():
    reference, rng = Shares([*map(str, range(200))], np.full(200, 0.005), 10**6), np.random.default_rng(0)
    (one,) = changes(reference, np.append(rng.integers(0, 200, 2000), np.zeros(25, int)))
    assert (one.significant, one.drift) == (True, False)
    assert changes(reference, rng.integers(0, 100, 20_000))[0].size == pytest.approx(np.pi / 2, abs=0.01)


def test_a_mean_is_compared_by_welchs_test_and_cohens_d():
    values = np.random.default_rng(0).normal(53, 12, 200)
    mean, spread = changes(Moments(50, 10, 5000), np.append(values, np.nan))
    welch = stats.ttest_ind_from_stats(values.mean(), values.std(), 200, 50, 10, 5000, equal_var=False)
    assert mean.p_value == pytest.approx(welch.pvalue, rel=0.05)
    assert mean.size == pytest.approx((values.mean() - 50) / 10)
    assert spread.size == pytest.approx(2**0.5 * np.log(values.std() / 10))


@pytest.mark.parametrize(
    ("shift", "scale", "rows", "drift"),
    [
        (0.1, 1.05, 10**5, [False, False]),  # significant, but small
        (0.5, 1, 8, [False, False]),  # large, but not significant
        (0.5, 1, 500, [True, False]),
        (0, 1.5, 500, [False, True]),
        (0, 0.5, 500, [False, True]),
        (0, 0, 500, [False, True]),
    ],
)
def test_drift_is_both_significant_and_large(shift, scale, rows, drift):
    found = changes(Moments(0, 1, 10**5, (-1.96, 1.96)), np.random.default_rng(0).normal(shift, scale, rows))
    assert [change.drift for change in found] == drift


def test_one_wild_value_neither_is_drift_nor_hides_it():
    values = np.append(np.random.default_rng(0).normal(size=500), 1e308)
    assert not any(change.drift for change in changes(Moments(0, 1, 5000), values))
    assert changes(Moments(0.5, 1, 5000), values)[0].drift


@pytest.mark.parametrize("law", [stats.norm(), stats.lognorm(1.5), stats.pareto(1.5), stats.bernoulli(0.04)])
@pytest.mark.parametrize("rows", [5, 100, 1000])
def test_rows_like_the_reference_are_drift_no_more_often_than_the_level_whatever_their_tail(law, rows):
    rng, alarms = np.random.default_rng(0), 0
    for known, new in zip(*(law.rvs(size=(200, n), random_state=rng) for n in (1000, rows)), strict=True):
        reference = Moments(known.mean(), known.std(), 1000, tuple(np.quantile(known, [0.025, 0.975])))
        alarms += any(change.drift for change in changes(reference, new.astype(float)))
    assert alarms <= stats.binom.ppf(0.99, 200, 0.01)

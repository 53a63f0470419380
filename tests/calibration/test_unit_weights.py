"""Thresholds from rows that come in groups."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch

import feduq
from feduq.calibration.conformal import Histogram, thresholds, tolerance_bound
from feduq.calibration.unit_weights import ONE, in_steps, independent_rows, row_weights
from feduq.federation.fixed_point import from_words, to_words

LEVEL = Fraction(9, 10)


def histogram(scores, units):
    weights = row_weights(np.asarray(units), torch.zeros(len(units), dtype=torch.int64))
    return Histogram.of(torch.tensor(scores, dtype=torch.float64), weights=weights)


def test_a_group_counts_for_one_to_four_rows_in_each_class():
    assert [independent_rows(np.zeros(n, int), n) for n in (1, 2, 6000)] == pytest.approx([1, 1.6, 4], rel=1e-3)
    assert (row_weights(np.array([0, 0, 0, 1]), torch.tensor([0, 0, 1, 0])) / ONE).tolist() == pytest.approx(
        [0.8, 0.8, 1, 1]
    )


def test_a_large_group_does_not_set_the_threshold_alone():
    found = histogram([0.0] * 5000 + list(range(1, 101)), [0] * 5000 + list(range(1, 101)))
    assert float(thresholds(found, LEVEL)) == pytest.approx(math.ceil(0.9 * 105 - 4), rel=0.003)


def test_the_margin_follows_the_groups_and_not_the_rows():
    scores = np.linspace(0, 1, 10_000)
    found = histogram(scores, np.arange(10_000) % 10)
    assert float(thresholds(found, LEVEL)) == pytest.approx(0.9 * 41 / 40, abs=0.003)
    assert tolerance_bound(found.tallies()[0], 0.8) == pytest.approx(35 / 39, abs=0.003)


def test_many_rows_of_too_few_groups_give_the_largest_score_and_few_rows_give_infinity():
    assert float(thresholds(histogram(np.linspace(0, 1, 50), [0] * 50), LEVEL)) == pytest.approx(1, abs=0.003)
    assert float(thresholds(histogram(np.linspace(0, 1, 8), [0] * 8), LEVEL)) == math.inf


def test_weights_add_up_under_masks():
    first, second = histogram([1.0, 2, 2], [0, 0, 0]), histogram([2.0, 3], [0, 1])
    total = from_words(to_words(first, first, 2) + to_words(second, first, 2), first)
    assert total.tallies()[0].weights / ONE == pytest.approx([2 / 3, 4 / 3 + 1, 1])


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_one_patient_with_most_rows_does_not_narrow_the_intervals_of_new_patients():
    rng = np.random.default_rng(0)
    x, patient = rng.normal(size=4000), np.maximum(0, np.arange(4000) - 3799)
    frame = pd.DataFrame({"x": x, "patient": patient, "y": x + rng.normal(size=4000) * np.where(patient, 1, 0.02)})
    p = feduq.fit("linear", frame, target="y", group="patient", workers=1, rounds=5).predict(frame[:2000])
    y = x[:2000] + rng.normal(size=2000)
    assert np.isfinite(p.upper).all()
    assert ((p.lower <= y) & (y <= p.upper)).mean() > 0.85


def test_weights_in_steps_are_alike_for_units_of_any_size_and_keep_every_running_sum_on_average():
    for rows in (20, 37, 500):
        weights = row_weights(np.zeros(rows, np.int64), torch.zeros(rows, dtype=torch.int64))
        stepped = torch.stack([in_steps(weights, (number + 0.5) / 100) for number in range(100)])
        assert stepped.unique().tolist() == [0, ONE // 4]
        np.testing.assert_allclose(stepped.cumsum(1).double().mean(0), weights.cumsum(0), rtol=0, atol=ONE / 400)

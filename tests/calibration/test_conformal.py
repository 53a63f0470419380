import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from feduq.calibration.conformal import EDGES, Histogram, exact, label_scores, thresholds
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Thresholds
from feduq.federation.queries import add


def threshold(scores, coverage=0.9):
    return float(thresholds(Histogram.of(torch.tensor(scores, dtype=torch.float64)), exact(coverage)))


def test_of_19_scores_the_18th_is_the_threshold():
    assert 18 <= threshold(list(range(1, 20))) < 18.05


def test_8_scores_admit_everything():
    assert threshold(list(range(1, 9))) == math.inf


def test_the_rank_is_exact_where_floats_would_round_up():
    assert math.ceil(0.07 * 100) == 8
    assert 7 <= threshold(list(range(1, 100)), 0.07) < 7.05


@given(
    st.lists(st.lists(st.tuples(st.floats(-700, 700), st.integers(0, 2)), max_size=40), min_size=1, max_size=4),
    st.integers(1, 99),
)
def test_a_threshold_is_never_below_the_exact_one_and_at_most_one_bin_above(workers, percent):
    tables = [torch.tensor(rows, dtype=torch.float64).reshape(-1, 2) for rows in workers]
    found = thresholds(
        reduce(add, [Histogram.of(table[:, 0], table[:, 1].long(), 3) for table in tables]), Fraction(percent, 100)
    )
    for group, value in enumerate(found):
        pooled = [*sorted(score for rows in workers for score, own in rows if own == group), math.inf]
        wanted = pooled[-(-percent * len(pooled) // 100) - 1]
        assert value >= wanted
        assert int(((wanted <= EDGES) & (value > EDGES)).sum()) == 0


def test_scores_of_near_certain_labels_do_not_tie():
    p = torch.tensor([[50.0, 0, 0], [60, 0, 0]], dtype=torch.float64).softmax(1)
    np.testing.assert_allclose(label_scores(p)[:, 0], [math.log(2) - 50, math.log(2) - 60])


@pytest.mark.parametrize(("held", "clear"), [([1, 0], True), ([0, 1], False), ([1, 1], False), ([0, 0], False)])
def test_an_answer_is_clear_if_its_set_holds_just_the_predicted_label(held, clear):
    calibration = Thresholds(Scaling(), torch.zeros(1, 2), torch.zeros(()))
    assert calibration.is_clear(torch.tensor([held]).bool(), torch.tensor([[0.7, 0.3]]), torch.tensor([0])) == clear

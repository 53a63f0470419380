"""Telling rows that were changed from rows that were added, removed or are all new."""

import numpy as np
import pytest

from feduq.data.holdout import Holdout, draw_lots
from feduq.data.row_sketch import Sketch, SketchSums
from feduq.data.rows import Rows
from feduq.planning.holdout import takes_sketch


def sums(x):
    return SketchSums.of(draw_lots("", Rows("", x, np.zeros(len(x))), Holdout(0.2, 0, content=())), x)


def corrected(x, count):
    return np.concatenate([x[:count] + np.eye(x.shape[1])[0], x[count:]])


CHANGES = {
    "the same": (lambda old, new: old[::-1], False),
    "grown": (lambda old, new: np.concatenate([new, old]), False),
    "shrunk": (lambda old, new: old[:150], False),
    "all new": (lambda old, new: new, False),
    "one corrected": (lambda old, new: corrected(old, 1), True),
    "rounded and sorted": (lambda old, new: old[old[:, 0].argsort()].round(1), True),
    "rounded and grown": (lambda old, new: np.concatenate([old.round(1), new[:100]]), True),
    "corrected and grown": (lambda old, new: np.concatenate([corrected(old, 45), new[:50]]), True),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("columns", [3, 30])
def test_only_changed_rows_are_noticed(change, columns):
    make, expected = CHANGES[change]
    for seed in range(5):
        old, new = np.random.default_rng(seed).normal(size=(2, 300, columns))
        assert sums(make(old, new)).may_have_changed(sums(old).sketch) == expected


def test_sums_stand_apart_only_if_no_mixture_of_earlier_ones_leaves_few_rows():
    x = np.random.default_rng(0).normal(size=(601, 3))
    first, second, grown, both = (sums(own).sketch for own in (x[:300], x[300:600], x[:301], x))
    assert first.stands_apart([])
    assert second.stands_apart([Sketch(), first])
    assert both.stands_apart([first])
    assert not grown.stands_apart([first])
    assert not both.stands_apart([second, first])


def test_a_masked_sum_is_not_asked_for_where_it_would_be_one_or_two_sites():
    rule = Holdout(0.2, 0, content=())
    assert takes_sketch(rule, [500, 99, 100], masked=False)
    assert not takes_sketch(rule, [500, 99, 100], masked=True)
    assert takes_sketch(rule, [500, 100, 100], masked=True)

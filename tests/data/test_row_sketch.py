"""Telling rows that were changed from rows that were added, removed or are all new."""

import numpy as np
import pytest

from feduq.data.holdout import Holdout, draw_lots
from feduq.data.row_sketch import SketchSums
from feduq.data.rows import Rows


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

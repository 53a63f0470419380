"""A row's lot follows from its content."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.holdout import Holdout, draw_lots, fold, fold_of
from feduq.data.labels import places
from feduq.data.row_keys import LABEL
from feduq.data.rows import Rows
from feduq.planning.datasets import Datasets, split_rows

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {"age": RNG.normal(size=400), "sex": RNG.choice(["f", "m"], 400), "ill": RNG.choice(["yes", "no"], 400)}
)
BY_CONTENT = Holdout(0.2, 0, content=(("age", "number", 0, 1), ("sex", "category", 0, 1), LABEL))


def lots(data, worker="north", holdout=BY_CONTENT):
    return draw_lots(worker, sources.read(data, "rows", parse_settings({"target": "ill"}), labelled=True), holdout)


def test_a_lot_stays_in_another_order_file_format_spelling_and_company(tmp_path):
    other = TABLE.assign(note=1, sex=TABLE["sex"].str.upper(), ill=TABLE["ill"] == "yes")
    other.iloc[:99:-1, ::-1].to_csv(tmp_path / "export.csv", index=False)
    np.testing.assert_array_equal(lots(tmp_path / "export.csv", "south"), lots(TABLE)[:99:-1])
    assert abs(np.corrcoef(lots(TABLE), lots(TABLE, holdout=replace(BY_CONTENT, seed=1)))[0, 1]) < 0.15


def test_no_lot_tells_the_size_of_a_wild_value():
    first, second = (lots(TABLE.assign(age=TABLE["age"].mask(TABLE.index == 3, wild))) for wild in (60, 80))
    np.testing.assert_array_equal(first, second)


def test_equal_rows_spread_evenly_and_keep_their_lots_however_they_are_ordered_or_dealt():
    x = RNG.integers(0, 2, (4000, 3))
    rows, holdout = Rows("", x, x[:, 0] ^ (RNG.random(4000) < 0.2)), Holdout(0.2, 0, content=(LABEL,))

    def drawn(*parts):
        return sorted(
            (lot, *x, y) for own in parts for lot, x, y in zip(draw_lots("", own, holdout), own.x, own.y, strict=True)
        )

    assert stats.kstest(draw_lots("", rows, holdout)[x.sum(1) == 0], "uniform").pvalue > 0.01
    dealt = split_rows(Datasets({"all": rows}, True, {}, {}), parse_settings({"workers": 200}), False)[0]
    assert drawn(rows) == drawn(rows.take(RNG.permutation(4000))) == drawn(*dealt.values())
    assert set(drawn(rows.take(np.arange(1000)))) < set(drawn(rows))


@pytest.mark.parametrize("folds", [2, 5, 7, 10])
def test_a_lot_at_the_edge_lies_in_the_fold_that_leaves_it_out(folds):
    edges = np.array([fold(number, folds)[0] for number in range(folds)])
    assert (
        fold_of(edges, folds).tolist() == fold_of(np.nextafter([*edges[1:], 1], 0), folds).tolist() == [*range(folds)]
    )


@pytest.mark.parametrize(
    ("labels", "classes", "expected"),
    [
        (["Y", True, "N", "FALSE", "maybe"], ["no", "yes"], [1, 1, 0, 0, -1]),
        (["yes", "n"], [False, True], [1, 0]),
        (["yes", "y"], ["X", "Y", "Z"], [-1, 1]),
        (["Y", "yes", "YES"], ["Y", "no", "yes"], [0, 2, 2]),
    ],
)
def test_spellings_of_yes_are_one_label_unless_they_are_classes_of_their_own(labels, classes, expected):
    assert places(labels, classes) == expected


def test_a_table_whose_columns_are_named_by_their_places_has_the_lots_of_its_array():
    x, y = np.random.default_rng(1).normal(size=(50, 12)), np.arange(50) % 2
    holdout = Holdout(0.2, 0, content=(*((str(place), "number", 0, 1) for place in range(12)), LABEL))
    table = pd.DataFrame(x).rename(columns=str).assign(ill=y)
    np.testing.assert_array_equal(lots(table, holdout=holdout), lots((x, y), holdout=holdout))

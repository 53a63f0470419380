"""With epsilon, one row never changes how the others are read. A file is read row by row, or refused."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.labels import positions

CLASSES = ("none", "1", "true", "müde", "0.05", "very ill")
NUMBERS = ["1.234", "1,234", "0.5", "2,5", "7", "1.200", "1.234.567", "5%", "6%", "0", "-", "", "-9", "true", "1"]
DATES = ["1/2/2020", "13/1/2020", "1/13/2020", "3.4.2020", "2020-01-02T03:00+06:00", "2020-01-02 03:00", "44216", ""]


def read(path, lines, kind="number", private=True, **options):
    """Return the rows' values of "x", each with the class of its label."""
    path.write_bytes(b"\n".join(line if isinstance(line, bytes) else line.encode() for line in lines))
    rows = sources.read(path, "", parse_settings({"target": "y", "epsilon": 1 if private else None} | options), True)
    column = rows.x.cells.column("x")
    if kind == "category":
        words, codes = column.words
        values = [None if code < 0 else words[code] for code in codes[rows.x.rows]]
    else:
        values = column.values(kind, rows.x.rows, "").tolist()
    return list(zip(map(str, values), positions(rows.labels, CLASSES).tolist(), strict=True))


def others_are_unchanged(path, lines, at, extra, **options):
    """Whether the file with one more line is refused, or has the rows of the file without it, and at most one more."""
    try:
        before, after = (read(path, own, **options) for own in (lines, [*lines[:at], extra, *lines[at:]]))
    except FeduqError:
        return True
    return before in (after, *(after[:row] + after[row + 1 :] for row in range(len(after))))


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize(
    ("lines", "at", "extra", "options"),
    [
        (["x,y", "1/2/2020,1", "3/4/2020,1"], 3, "13/1/2020,1", {"kind": "date", "date_order": "mdy"}),
        (["x;y", "1,234;1", "2,345;1"], 3, "0.5;1", {"decimal": "comma"}),
        (["x;y", "1.234;1", "2.345;1"], 3, "0.5;1", {"decimal": "comma"}),
        (["x,z,y", "1.234,7,1", "2.345,7,1"], 3, '7,"0,5",1', {}),
        (["x,y", "5%,1", "5%,1", "7,1"], 4, "6%,1", {"kind": "category"}),
        (["x,y", "1,none", "2,none"], 3, "3,1", {}),
        (["x,y", "1,true", "2,true", "3,none"], 1, "4,1", {}),
        (["x,y", "1,müde", "2,müde"], 3, "3,müde".encode("cp1252"), {}),
        (["x,y,", "a,none,", "b,none,", "c,none,"], 3, "y,x,z", {"kind": "category"}),
        (["x,y", "a,none", "b,none"], 3, "x;y;z", {"kind": "category"}),
        (["y,x,z", "none,1,2", "none,1,2", "very ill,,", "very ill,,"], 5, "none,1,2", {}),
        (["x,y", "a,none", "b,none", "mean,none"], 4, "c,none", {"kind": "category"}),
        (["none,,", "none,,", "none,1,2"], 0, "none,3,4", {"columns": ["y", "x", "z"]}),
        (["1,5;1", "2,5;1"], 2, "1,5;1,0", {"columns": ["x", "y"]}),
        (["1,5 1", "2,5 1"], 2, "1,5 1,0", {"columns": ["x", "y"]}),
    ],
    ids=[
        *("date order", "comma", "thousands", "another column", "per cent", "target's kind", "true and 1", "encoding"),
        *("header", "separator", "notes", "total", "titles", "semicolon without header", "space without header"),
    ],
)
def test_a_row_that_would_change_the_others_does_not_with_epsilon(tmp_path, lines, at, extra, options):
    assert not others_are_unchanged(tmp_path / "t.csv", lines, at, extra, private=False, **options)
    assert others_are_unchanged(tmp_path / "t.csv", lines, at, extra, **options)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@settings(max_examples=300, derandomize=True)
@given(st.data(), st.sampled_from(["number", "date", "category"]), st.sampled_from(",;"))
def test_no_row_changes_the_others(tmp_path, data, kind, separator):
    cells = st.sampled_from(DATES if kind == "date" else NUMBERS)
    labels = st.sampled_from(["none", "1", "true", "müde", "5%", "-"])
    line = st.builds(f'"{{}}"{separator}"{{}}"'.format, cells, labels)
    extra, *lines = data.draw(st.lists(line, min_size=2, max_size=5))
    choices = {"decimal": ["point", "comma"], "date_order": ["dmy", "mdy"], "missing": ["x:-9", "x:5%"]}
    options = {name: data.draw(st.sampled_from([*own, None])) for name, own in choices.items()}
    at = data.draw(st.integers(1, len(lines) + 1))
    assert others_are_unchanged(tmp_path / "t.csv", [f"x{separator}y", *lines], at, extra, kind=kind, **options)


@pytest.mark.parametrize(
    ("lines", "options", "values"),
    [
        (["A title", "Exported,2020", "x,y", "1.234,1", "2.345,1"], {}, [1.234, 2.345]),
        (["x;y", "1,234;1", "2,5;1"], {"decimal": "comma"}, [1.234, 2.5]),
        (["x,y", "5%,1", "6%,1", "0,1", "-,1"], {}, [0.05, 0.06, 0.0, float("nan")]),
        (["x,y", "1,müde".encode("cp1252"), "2,y"], {}, [1.0, 2.0]),
        (["1, none", "2, none"], {"columns": ["x", "y"]}, [1.0, 2.0]),
    ],
)
def test_ordinary_files_are_read(tmp_path, lines, options, values):
    assert [value for value, _ in read(tmp_path / "t.csv", lines, **options)] == list(map(str, values))


@pytest.mark.parametrize(("private", "order", "day"), [(True, "mdy", 31.0), (False, "dmy", 1.0)])
def test_a_column_that_contradicts_the_date_order_gives_a_warning(tmp_path, private, order, day):
    with pytest.warns(FeduqWarning, match=f"--date-order is mdy, but .* are read as {order}"):
        rows = read(tmp_path / "t.csv", ["x,y", "2/1/1970,1", "13/1/1970,1"], "date", private, date_order="mdy")
    assert [float(value) for value, _ in rows] == [day, 12]


def test_per_cent_beside_bare_numbers_is_refused(tmp_path):
    with pytest.raises(FeduqError, match='"97" is not a number'):
        read(tmp_path / "t.csv", ["x,y", "95%,1", "96%,1", "97,1"])


def test_a_workbooks_own_numbers_do_not_follow_a_decimal_comma(tmp_path):
    pd.DataFrame({"x": [1.234, "2,345"], "y": ["a", "b"]}).to_excel(path := tmp_path / "t.xlsx", index=False)
    table = sources.read(path, "", parse_settings({"target": "y", "epsilon": 1, "decimal": "comma"}), True).x
    with pytest.warns(FeduqWarning, match="read as comma"):
        assert table.cells.column("x").values("number", table.rows, "").tolist() == [1.234, 2.345]


def test_a_private_simulation_asks_for_the_order_of_dates(tmp_path):
    (schema := tmp_path / "schema.toml").write_text("classes = [0, 1]\n[columns]\nx = [2020-01-01, 2020-12-31]\n")
    frame = pd.DataFrame({"x": [f"{day}/1/2020" for day in range(1, 21)], "y": [0, 1] * 10})
    with pytest.raises(FeduqError, match="other rows may not decide"):
        feduq.fit("linear", [frame], target="y", epsilon=1, schema=schema, calibration_share=0)

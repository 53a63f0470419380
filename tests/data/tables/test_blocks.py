"""A file that is split in blocks gives the rows, warnings and errors that it gives line by line."""

import csv
import gc
import io
import warnings
import weakref

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables import csv_files, row_chunks
from feduq.data.tables.cells import Cells
from feduq.data.tables.csv_files import split_block
from feduq.errors import FeduqError

CELLS = ["1", "", " 2", "x y ", '"p,q"', '""', '"a""b"', '" s"', ' "t"', "5'1\"", '"u"v', '"w\nz"', "\ufeffa", "é\0"]
ROWS = ["", ",,", " ,\xa0,\x1f", "a,b,c", "\ufeffa,b,c", "1,2", "1,2,3,", "1,2,3,4", '1,"2,3', "A note,,"]
ROWS += ["Total,1,2", ", mean ,2", "a,1,2", '"1\n",2,3', '1,"2\r\n\r\n3",4']


@settings(max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from(CELLS), min_size=2, max_size=2), min_size=1, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.booleans(),
)
def test_a_block_has_the_cells_that_the_csv_module_gives(rows, separator, end, closed):
    text = end.join(map(separator.join, rows)) + end * closed
    if block := split_block(text, separator, 2, 7):
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=True)
        assert list(block.lines()) == list(enumerate(lines, 7))


def test_quoted_and_padded_cells_are_split_in_a_block():
    block = split_block('"a, ""b""", 1\r\n"",2\r\n', ",", 2, 1)
    assert list(block.lines()) == [(1, ['a, "b"', "1"]), (2, ["", "2"])]


def outcome(path):
    with warnings.catch_warnings(record=True, action="always") as said:
        try:
            chunks = [
                (cells.row_numbers.tolist(), [column.raw.to_pylist() for column in cells.columns.values()])
                for cells in csv_files.read_delimited(path, ["b"], parse_settings({}))
            ]
        except FeduqError as error:
            return str(error)
    return chunks, [str(own.message) for own in said]


@settings(max_examples=100)
@given(
    st.dictionaries(st.integers(0, 70) | st.integers(65, 70), st.sampled_from(ROWS), max_size=4),
    st.sampled_from([1, 130, 200, 10_000]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_odd_rows_are_treated_alike_wherever_the_blocks_end(tmp_path, odd, size, end):
    lines = ["A title", "a,b,c", *(odd.get(row, f"{row},x,{row % 7}") for row in range(71))]
    (path := tmp_path / "t.csv").write_bytes(end.join(lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_chunks, "_CHUNK", 50)
        patch.setattr(csv_files, "_BLOCK", size)
        in_blocks = outcome(path)
        patch.setattr(csv_files, "_BLOCK", 10_000)
        patch.setattr(csv_files, "split_block", lambda *_: None)
        assert in_blocks == outcome(path)


def test_a_word_for_a_total_that_stands_in_a_block_is_a_category_in_the_last_row(tmp_path):
    (path := tmp_path / "t.csv").write_text("a,b,c\n,average,1\n" + "x,y,2\n" * 30 + "average,y,3\n")
    ((numbers, _),), said = outcome(path)
    assert (numbers, said) == (list(range(2, 34)), [])


@pytest.mark.parametrize(
    ("last", "value"), [("2", 2), (" 2 ", 2), ("NaN", np.nan), ("", np.nan), ("-99", np.nan), (None, np.nan)]
)
def test_one_late_cell_among_plain_floats_is_read_as_anywhere(last, value):
    cells = Cells("t", [("x", pa.array(["0.5"] * 99 + [last]))], np.arange(100), parse_settings({"missing": "-99"}))
    np.testing.assert_array_equal(cells.column("x").values("number", np.arange(100), ""), [0.5] * 99 + [value])


def test_streamed_chunks_are_freed_without_the_garbage_collector(tmp_path, monkeypatch):
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 50)
    monkeypatch.setattr(row_chunks, "_CHUNK", 20)
    gc.disable()
    try:
        chunks = [weakref.ref(rows.x.cells) for rows in sources.read_in_parts(path, parse_settings({}), ["a"])]
        assert [chunk() for chunk in chunks[:-1]] == [None] * 4
    finally:
        gc.enable()

"""Tables as input: reading a table file whole or in chunks, and taking its target, groups and workers from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from feduq.config.settings import DataSettings
from feduq.data.codes import is_padded, without_zeros
from feduq.data.follow_up import follow_up_of_table
from feduq.data.labels import distinct
from feduq.data.rows import Array, Index, Rows, RowSelection, parts_of
from feduq.data.tables.binary_files import read_parquet_folder
from feduq.data.tables.cells import Cells, Column, Question, check_one_target, is_private
from feduq.data.tables.column_names import key
from feduq.data.tables.csv_files import read_delimited
from feduq.data.tables.registry import READERS
from feduq.data.tables.second_headers import second_header_rows
from feduq.errors import FeduqError, Refusal, listing, warn


@dataclass(frozen=True)
class Table(RowSelection):
    """A selection of a table's rows. All selections from one table share its cells."""

    cells: Cells
    rows: Index
    frame: pd.DataFrame | None = None  # the DataFrame that the user gave, if the table came as one

    def as_given(self) -> pd.DataFrame:
        """Return the rows as a DataFrame without the target, for the user's own functions."""
        hidden = set(map(key, self.cells.settings.target_columns))
        if self.frame is not None:
            return self.frame.iloc[self.rows, [key(str(name)) not in hidden for name in self.frame.columns]]
        return pd.DataFrame(
            {c.name: _given(c, self.rows) for name, c in self.cells.columns.items() if name not in hidden}
        )


def stream_table(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield a table file in chunks. `wanted` holds column names by which to recognise the header.

    If a chunk holds an ambiguous number or date, one more pass over the whole file looks for its convention.
    """
    reader = read_parquet_folder if path.is_dir() else READERS.get(path.suffix.lower(), read_delimited)
    per_cent: dict[str, bool] = {}
    signs: dict[tuple[str, str], str] = {}

    @cache
    def proven(quantity: Question) -> dict[str, frozenset[int]]:
        proof: dict[str, frozenset[int]] = {}
        for cells in reader(path, wanted, settings):
            proof |= {name: proof.get(name, shown) | shown for name, shown in cells.own_proof(quantity).items()}
        return proof

    for cells in reader(path, wanted, settings):
        cells.proven, cells.per_cent, cells.signs_of_lost_zeros = proven, per_cent, signs
        yield cells


def read_table(path: Path, wanted: Sequence[str], settings: DataSettings) -> Cells:
    """Read a whole table file into memory. `wanted` holds column names by which to recognise the header."""
    stream = stream_table(path, wanted, settings)
    first = next(stream)
    pieces: dict[str, list[pa.Array]] = {name: [] for name in first.columns}
    numbers = []
    for cells in chain([first], stream):
        numbers.append(cells.row_numbers)
        for name, column in cells.columns.items():
            pieces[name].append(column.raw)

    def whole(name: str, column: Column) -> pa.Array:
        values = pa.concat_arrays(pieces.pop(name))
        pa.default_memory_pool().release_unused()  # or the pieces' memory would stay with the process
        return values.dictionary_encode() if column.declared_categorical else values

    columns = ((column.name, whole(name, column)) for name, column in first.columns.items())
    cells = Cells(first.origin, columns, np.concatenate(numbers), settings, first.separator)
    cells.plain_header, cells.durations = first.plain_header, first.durations
    cells.typed, cells.labelled_numbers = first.typed, first.labelled_numbers  # a file that has them is one chunk
    return cells


def table_rows(cells: Cells, labelled: bool, frame: pd.DataFrame | None = None) -> Rows:
    """Turn cells into a data set. If it is `labelled`, its labels, groups and workers are read from their columns.

    Rows without a target are left out, with a warning.
    """
    settings, table = cells.settings, Table(cells, np.arange(len(cells)), frame)
    if not labelled:
        return Rows(cells.origin, table)
    if settings.target is None:
        names = listing((column.name for column in cells.columns.values()), 20)
        question = "Say which column of {} to predict, with target."
        raise Refusal(f"{question.format(cells.origin)} It has: {names}.", question.format("its table"))
    check_one_target(settings.target, cells.columns)
    target = cells.column(settings.target)
    if settings.text and cells.column(settings.text) is target:
        raise Refusal("text and target name the same column.")
    if settings.event:
        return with_labels(table, follow_up_of_table(cells))
    asked = settings.task not in (None, "classification")
    numeric = asked or _holds_numbers(target)
    if numeric and is_private(settings) and not asked and target.fits("number").sum() == 1:
        problem = "is the target's only number. With epsilon, one row may not make the target a column of numbers."
        cell = target.cell(int(target.fits("number").argmax()))
        raise Refusal(f"{cell} {problem} Correct it, or pass --missing for it.", "It cannot tell its target's kind.")
    absent = target.void if numeric else target.blank
    if absent.any():
        rows = listing(cells.row_numbers[absent], 5)
        warn(f'{cells.origin}: {absent.sum():,} rows have no "{target.name}" and are left out (row {rows}).')
    # A DataFrame or a Parquet file may still have the rows that the other readers leave out.
    above = second_header_rows(cells) if cells.typed else 0
    table = table[~absent & (table.rows >= above)]
    if numeric:
        advice = (
            f'Correct it, or pass --missing "{target.name}:WORD", or --categorical "{target.name}" if it is a class.'
        )
        y = target.values("number", table.rows, advice)
    else:
        _check_booleans(target, settings)
        y = _words(target, table.rows)
    if not asked and target.padded:  # whether the zeros count depends on the classes of all workers
        words, codes = target.spellings
        padded = np.array([*map(is_padded, words)])[codes[table.rows]]
        y = np.where(padded, np.array(words, object)[codes[table.rows]], y.astype(object))
    return with_labels(table, y)


def target_column(rows: Rows) -> Column | None:
    """Return the column from which the labels were read, if they come from a table."""
    x = parts_of(rows.x)[0]
    return x.cells.columns.get(key(x.cells.settings.target or "")) if isinstance(x, Table) else None


def plain_labels(rows: Rows) -> Array:
    """Return the labels, in which a table's numbers with leading zeros are those numbers, [N]."""
    if rows.labels.dtype != object or not (target := target_column(rows)) or not target.padded:
        return rows.labels
    found, codes = distinct(rows.labels)
    return np.array([*map(without_zeros, found)], float if _holds_numbers(target) else object)[codes]


def _holds_numbers(target: Column) -> bool:
    as_words = key(target.name) in map(key, target.cells.settings.categorical) or target.declared_categorical
    return target.mostly("number") and not as_words


def with_labels(table: Table, y: Array) -> Rows:
    """Return a table's rows as a data set with these labels, and with the groups and workers that its columns hold."""
    cells, group = table.cells, table.cells.settings.group
    groups = None if group is None else groups_in(table, group)
    return Rows(cells.origin, table, y, groups, _keys(cells, cells.settings.worker_column, table.rows))


def groups_in(table: Table, name: str) -> Array:
    """Return each row's group, [N]. A row that lacks one is a group by itself, unless windows or epsilon need it."""
    cells, column = table.cells, table.cells.column(name)
    if cells.settings.window or is_private(cells.settings):
        _keys(cells, name, table.rows)
    blank = column.blank[table.rows]
    groups = np.array([*column.words[0], ""], object)[column.words[1][table.rows]]
    groups[blank] = [f"\nrow {number}" for number in cells.row_numbers[table.rows[blank]]]  # no cell has a line break
    return groups


def _keys(cells: Cells, name: str | None, rows: Index) -> Array | None:
    """Return the rows' values in the group or worker column, where none may be missing, or None without that column."""
    if name is None:
        return None
    column = cells.column(name)
    _check_booleans(column, cells.settings)
    if column.blank[rows].any():
        raise Refusal(
            f"{column.cell(int(rows[column.blank[rows].argmax()]))} is missing, but every row needs one.",
            f'Its column "{column.name}" has an empty cell, but every row needs one.',
        )
    return _words(column, rows)


def _check_booleans(column: Column, settings: DataSettings) -> None:
    """With epsilon, refuse a column with both true and 1. They are one value, which the first row would name."""
    if is_private(settings):
        equal = {(word, isinstance(word, bool)) for word in column.words[0] if word in (0, 1)}
        if len(equal) > len(dict(equal)):
            raise FeduqError(
                f'"{column.name}" has both true and 1, or false and 0. With epsilon, write each value in one way.'
            )


def _words(column: Column, rows: Index) -> Array:
    words, codes = column.words
    return np.array(words, object)[codes[rows]]


def _given(column: Column, rows: Index) -> Any:
    """Return a column for a DataFrame: floats if every filled cell is a number, or else its values as words."""
    if (column.fits("number") | column.void).all():
        return column.values("number", rows, "")
    return pd.Series(_words(column, rows)).mask(column.blank[rows])

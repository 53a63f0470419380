"""A worker's description of its data: its format, column names and kind of target, with no value from any row."""

from dataclasses import dataclass

from feduq.data.checksums import fingerprint
from feduq.data.labels import distinct
from feduq.data.rows import Array, Rows
from feduq.data.tables.cells import QUANTITIES, Cells, Column
from feduq.data.tables.column_names import key, non_input_keys
from feduq.data.tables.identifiers import has_repeats, identifying
from feduq.data.tables.table import Table
from feduq.federation.queries import Query, WorkerData
from feduq.statistics.input_format import InputFormat

_MOST_NUMBERED_CLASSES = 20


@dataclass(frozen=True)
class ColumnProfile:
    """A worker's description of one column.

    The counts are of the worker's rows. What the column looks like is judged on its whole file.
    """

    name: str
    is_input: bool = False  # False for the target, the group, the worker's column and ignored ones
    filled: int = 0
    numbers: int = 0
    dates: int = 0
    declared_categorical: bool = False  # by the file's format
    identifying: str | None = None  # what it is, if it may identify a person
    repeats: bool = False  # it is an identifier that several rows share
    has_negatives: bool = False


@dataclass(frozen=True)
class Profile:
    """A worker's reply to `DataProfile`."""

    format: InputFormat
    fingerprint: str  # changes with the rows
    labels: int  # the number of distinct labels
    has_words: bool  # some label is text or a boolean
    is_quantity: bool  # the labels have fractions, or are more whole numbers than a table's classes would be
    declared_categorical: bool  # the target, by the user or the file's format
    columns: dict[str, ColumnProfile]  # by key


@dataclass(frozen=True)
class DataProfile(Query[Profile]):
    """Asks a worker for the description of its data from which the task and the columns are chosen."""

    begins_job = True

    def compute(self, worker: WorkerData) -> Profile:
        rows, labels = worker.rows, distinct(worker.rows.labels)[0]
        many, categorical, columns = False, False, {}
        if isinstance(table := rows.x, Table):
            many = _has_many_targets(table.cells, len(labels))
            categorical = rows.labels.dtype == object and bool(table.cells.settings.target)
            columns = {name: _column(table, name, worker) for name in table.cells.columns}
        return Profile(
            InputFormat.of(rows),
            fingerprint(rows),
            len(labels),
            has_words=any(isinstance(label, str | bool) for label in labels),
            is_quantity=many or any(isinstance(label, float) for label in labels),
            declared_categorical=categorical,
            columns=columns,
        )


def are_classes(rows: Rows) -> bool:
    """Whether the labels are words, or numbers that do not look like a quantity. No setting has a say in it."""
    labels = distinct(rows.labels)[0]
    many = isinstance(rows.x, Table) and len(labels) > _MOST_NUMBERED_CLASSES
    return rows.labels.dtype == object or not (many or any(isinstance(label, float) for label in labels))


def _has_many_targets(cells: Cells, own: int) -> bool:
    """Whether the target has more values than classes would. A small worker goes by its whole file."""
    if cells.settings.target and not cells.settings.positive and own <= _MOST_NUMBERED_CLASSES:
        own = len(cells.column(cells.settings.target).words[0])
    return own > _MOST_NUMBERED_CLASSES


def _column(table: Table, name: str, worker: WorkerData) -> ColumnProfile:
    column, closed = table.cells.columns[name], worker.closed
    if name == key(table.cells.settings.text or ""):
        return ColumnProfile(column.name, filled=int((~column.blank[table.rows]).sum()))
    if name in non_input_keys(table.cells.settings):
        return ColumnProfile(column.name)
    if name in closed:
        filled, numbers, dates = len(table), 0, 0  # counts would confirm a guess at the rows
    else:
        filled = int((~column.void[table.rows]).sum())
        numbers, dates = (int(column.fits(quantity, table.rows).sum()) for quantity in QUANTITIES)
    reason = column.remembered(identifying)
    repeats = reason == "an identifier" and column.remembered(has_repeats)
    # Over too few cells, it would tell their sign.
    negatives = numbers >= worker.min_rows and bool(column.remembered(_negatives)[table.rows].any())
    counts, declared = (filled, numbers, dates), column.declared_categorical
    return ColumnProfile(column.name, True, *counts, declared, closed.get(name, reason), repeats, negatives)


def _negatives(column: Column) -> Array:
    """Return a mask of the column's cells that hold a number below 0."""
    return (column.parsed("number").readings[0] < 0) & ~column.blank

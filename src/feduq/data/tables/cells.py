"""The cells of one table, column by column, read as numbers, dates or words on demand."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeVar, cast

import pyarrow as pa

from feduq.config.settings import DataSettings, PrivacySettings
from feduq.data.rows import Array, Index
from feduq.data.tables.column_names import key, tidy
from feduq.data.tables.column_quantities import ColumnQuantities
from feduq.data.tables.column_words import ColumnWords
from feduq.data.tables.number_and_date_parsing import (
    Floats,
)
from feduq.data.tables.parsed_column import Quantity as Quantity
from feduq.errors import FeduqError, Refusal, nearest

Question = Quantity | Literal["thousands"]  # what only a whole file can settle
Found = TypeVar("Found")


class Column(ColumnWords, ColumnQuantities):
    """One column of a table, which can be read as words or as a quantity."""


class Cells:
    """The columns of a whole table, or of one chunk of a file that is streamed.

    `columns` holds them by their `key`. `origin` and `row_numbers` [rows] tell messages where a cell is.
    """

    def __init__(
        self,
        origin: str,
        columns: Iterable[tuple[str, pa.Array]],
        row_numbers: Index,
        settings: DataSettings,
        separator: str | None = None,
    ) -> None:
        self.origin, self.row_numbers, self.settings, self.separator = origin, row_numbers, settings, separator
        self.private = is_private(settings)
        self.columns: dict[str, Column] = {}
        self.plain_header = True  # see `Header.plain`
        self.typed = False  # the source names and types its columns itself
        self.durations: set[str] = set()  # the columns of seconds that the file's format has typed as durations
        self.labelled_numbers: dict[str, Floats] = {}  # by column, the codes behind a statistics program's labels
        self.given_labels: Array | None = None  # [rows], if they came beside the table
        self._found: dict[object, Any] = {}
        # For a chunk, `stream_table` replaces these: what the whole file proves, and what earlier chunks have shown.
        self.proven: Callable[[Question], dict[str, frozenset[int]]] = self.own_proof
        self.per_cent: dict[str, bool] = {}  # by column, whether its numbers have that sign
        self.signs_of_lost_zeros: dict[tuple[str, str], str] = {}  # by column and kind, in a message's words
        ignored = {key(name) for name in settings.ignore}
        for name, raw in columns:
            if key(name) in self.columns and key(name) not in ignored:
                raise FeduqError(f'{origin} has two columns named "{tidy(name)}". Rename one, or pass --ignore for it.')
            self.columns[key(name)] = Column(self, tidy(name), raw)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def column(self, name: str, optional: bool = False) -> Column:
        """Return the column of that name, whatever its case or padding.

        A name that the table lacks is refused or, if it is `optional`, gives a column of gaps.
        """
        if key(name) in self.columns:
            return self.columns[key(name)]
        if not optional:
            raise no_column(self.origin, name, [column.name for column in self.columns.values()])
        return self.remembered(_gaps, name)

    def remembered(self, find: Callable[..., Found], *arguments: object) -> Found:
        """Return `find(self, *arguments)`, which is computed once for all the workers that share the table."""
        if (name := (find, *arguments)) not in self._found:
            self._found[name] = find(self, *arguments)
        return cast(Found, self._found[name])

    def own_proof(self, quantity: Question) -> dict[str, frozenset[int]]:
        """Return, for each column that is mostly of this quantity, the conventions that its cells here prove.

        See `Parsed.proven`. For "thousands", return each column's `signs_of_thousands`.
        """
        if quantity == "thousands":
            return {name: column.signs for name, column in self.columns.items()}
        return {
            name: column.parsed(quantity).proven for name, column in self.columns.items() if column.mostly(quantity)
        }


def _gaps(cells: Cells, name: str) -> Column:
    return Column(cells, name, pa.nulls(len(cells), pa.large_string()))


def is_private(settings: DataSettings) -> bool:
    """Whether the rows are read for a job with epsilon.

    ε bounds what one row adds to a sum, so that row must not change how others are read. Where feduq would guess from
    the rows, it then goes by the settings or by a fixed rule, or refuses the file.
    """
    return isinstance(settings, PrivacySettings) and settings.epsilon is not None


def no_column(origin: str, name: str, names: Sequence[str]) -> Refusal:
    """Return the error for a missing column. The form that may leave a site does not name the columns that exist."""
    return Refusal(f'{origin} has no column "{name}". {nearest(name, names)}', f'It has no column "{name}".')


def check_one_target(target: str | None, names: Iterable[str]) -> None:
    """Refuse a target that is no column, but a list of several."""
    keys = set(map(key, names))
    if target and key(target) not in keys and set(map(key, target.split(","))) <= keys:
        raise Refusal(
            "target names several columns, but feduq does not support several labels. Fit one model for each."
        )

"""Which of a column's cells are missing, and which can be read as a number, a date or a time."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feduq.data.rows import Index
from feduq.data.tables.column_names import key
from feduq.data.tables.number_and_date_parsing import (
    Floats,
    Parsed,
    cast_floats,
    parse_dates,
    parse_numbers,
    parse_times,
    plain_numbers,
    signs_of_thousands,
)

if TYPE_CHECKING:
    from feduq.data.tables.cells import Cells

Quantity = Literal["number", "date", "time"]  # a time of day or a duration is read as seconds
QUANTITIES: tuple[Quantity, ...] = get_args(Quantity)

MISSING_WORDS: tuple[str, ...] = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n")
# What a spreadsheet shows for a formula that failed.
MISSING_WORDS += ("#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#spill!", "#calc!", "#error!")
NO_NUMBER = ("-", "--", "–", "—", ".", "none")  # missing among numbers, but possibly a category among words


class ParsedColumn:
    """A column's cells, which are parsed on first use.

    `raw` [rows] holds text, or numbers that the file's format has typed. `stored` holds the same cells in whatever type
    a Parquet file gives them.
    """

    def __init__(self, cells: "Cells", name: str, raw: pa.Array) -> None:
        self.cells, self.name, self.raw = cells, name, raw
        self.declared_categorical = pa.types.is_dictionary(raw.type)
        if self.declared_categorical:
            self.raw = raw.dictionary_decode()
        self.stored = self.raw
        self.typed = pa.types.is_integer(self.raw.type) or pa.types.is_floating(self.raw.type)
        self._fitting: dict[Quantity, NDArray[np.bool_]] = {}
        self._judgements: dict[object, Any] = {}

    def parsed(self, quantity: Quantity) -> Parsed:
        """Return the cells parsed as numbers, dates or times, by both conventions."""
        return self._numbers if quantity == "number" else self._dates if quantity == "date" else self._times

    @cached_property
    def blank(self) -> NDArray[np.bool_]:
        """A mask [rows] of the cells that are empty, or hold a word or a number that stands for missing."""
        if self._all_numbers:
            return np.zeros(len(self.raw), bool)
        blank = self._text.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
        if marks := self.missing_marks():
            blank = blank | np.isin(self._numbers.readings[0], parse_numbers(pa.array(marks)).readings[0])
        return blank | self._among(marks)

    @cached_property
    def void(self) -> NDArray[np.bool_]:
        """A mask [rows] of the cells that are missing if the column holds numbers or dates.

        These are the blank cells, and marks such as "-" that could be a category among words.
        """
        if self._all_numbers:
            return self.blank
        rest = ~self.blank & np.isnan(self._numbers.readings[0])
        return self.blank | self._among(NO_NUMBER) if rest.any() else self.blank

    def fits(self, quantity: Quantity, rows: Index | slice = slice(None)) -> NDArray[np.bool_]:
        """Return a mask of those of `rows` whose cell is not blank and can be read as this quantity."""
        if quantity not in self._fitting:
            self._fitting[quantity] = ~np.isnan(self.parsed(quantity).readings[0]) & ~self.blank
        return self._fitting[quantity][rows].copy()

    def remembered(self, judge: Callable[[Self], Any]) -> Any:
        """Return `judge(self)`, which is computed once for all the workers that share the column's file."""
        if judge not in self._judgements:
            self._judgements[judge] = judge(self)
        return self._judgements[judge]

    def mostly(self, quantity: Quantity) -> bool:
        """Whether more than half of the filled cells can be read as this quantity."""
        return bool(2 * np.count_nonzero(self.fits(quantity)) > np.count_nonzero(~self.void))

    @cached_property
    def signs(self) -> frozenset[int]:
        """The column's `signs_of_thousands`."""
        return frozenset() if self.typed else signs_of_thousands(self._text)

    @cached_property
    def has_ratios(self) -> bool:
        """Whether a cell such as 1:80 or 2:1 shows that one such as 1:20 is no time either."""
        return bool((self.matching(r"^\d+:\d+$") & np.isnan(self._times.readings[0]) & ~self.blank).any())

    def cell(self, row: int) -> str:
        """Describe a cell for a message: its file, row, column and content."""
        where = f'{self.cells.origin}, row {self.cells.row_numbers[row]}, column "{self.name}"'
        return f'{where}: "{self.raw[row].as_py()!s:.60}"'

    def missing_marks(self) -> list[str]:
        """Return the user's words for missing that apply here: "column:word", or "word" for every column."""
        own, entries = key(self.name), self.cells.settings.missing
        splits = ((entry[:at], entry[at + 1 :]) for entry in entries for at in range(len(entry)) if entry[at] == ":")
        return [word.strip() for name, word in splits if key(name) == own] + [e for e in entries if ":" not in e]

    @cached_property
    def _text(self) -> pa.Array:
        """The cells without padding, and null where a common word for missing stands.

        Typed numbers stay as they are.
        """
        if self.typed or self._floats is not None:
            return self.raw
        text = pc.utf8_trim_whitespace(self.raw)
        missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, text.type))
        missing = pc.and_(missing, pc.not_equal(text, "Na")).fill_null(True)  # sodium
        text = self.raw if text == self.raw and not self.raw.offset else text  # an equal copy would only take memory
        if not pc.any(missing).as_py():
            return text
        return pa.Array.from_buffers(text.type, len(text), [pc.invert(missing).buffers()[1], *text.buffers()[1:]])

    @cached_property
    def _floats(self) -> Floats | None:
        """The text as numbers, if every cell is a finite float as it stands."""
        values = cast_floats(self.raw)
        return values if values is not None and np.isfinite(values).all() else None

    @cached_property
    def _all_numbers(self) -> bool:
        """Whether every cell is text that has just one reading as a number, and none can stand for missing."""
        if self.typed or self._floats is None or self.missing_marks():
            return False
        return self._numbers.readings[0] is self._floats

    @cached_property
    def _distinct(self) -> tuple[pa.Array, Index]:
        encoded = self._text.dictionary_encode()
        return encoded.dictionary, encoded.indices.fill_null(-1).to_numpy().astype(np.int64)

    @cached_property
    def _numbers(self) -> Parsed:
        return self._parse_numbers(self.cells.private)

    def _parse_numbers(self, rowwise: bool) -> Parsed:
        if self.typed:
            values = self.raw.to_numpy(zero_copy_only=False).astype(float)
            values[np.isinf(values)] = np.nan
            return Parsed((values, values))
        floats = cast_floats(self._text) if self._floats is None else self._floats
        quick = None if self.cells.settings.decimal == "comma" else plain_numbers(self._text, floats)
        return quick or parse_numbers(self._distinct[0], rowwise).take(self._distinct[1])

    @cached_property
    def _dates(self) -> Parsed:
        if self.typed or not (np.isnan(self._numbers.readings[0]) & ~self.void).any():
            nothing = np.broadcast_to(np.nan, len(self.raw))
            return Parsed((nothing, nothing))
        return parse_dates(self._distinct[0]).take(self._distinct[1])

    @cached_property
    def _times(self) -> Parsed:
        if self.typed or not (np.isnan(self._numbers.readings[0]) & ~self.void).any():
            return self._dates
        seconds = np.append(parse_times(self._distinct[0]), np.nan)[self._distinct[1]]
        return Parsed((seconds, seconds))

    def matching(self, pattern: str) -> NDArray[np.bool_]:
        """Return a mask [rows] of the cells of text in which the pattern is found."""
        if self.typed:
            return np.zeros(len(self.raw), bool)
        return pc.match_substring_regex(self._text, pattern).fill_null(False).to_numpy(zero_copy_only=False)

    def _among(self, words: Sequence[str]) -> NDArray[np.bool_]:
        if self.typed or not words:
            return np.zeros(len(self.raw), bool)
        wanted = pa.array([word.lower() for word in words], self._text.type)
        return pc.is_in(pc.utf8_lower(self._text), wanted).to_numpy(zero_copy_only=False)

"""The cells of one table, column by column, read as numbers, dates or words on demand."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from feduq.config.settings import DataSettings, PrivacySettings
from feduq.data.codes import LONGEST_NUMBER, is_padded, without_zeros
from feduq.data.labels import Label, plain
from feduq.data.rows import Array, Index
from feduq.data.tables.column_names import key, tidy
from feduq.data.tables.number_and_date_parsing import (
    DAY,
    Floats,
    Parsed,
    are_decimals,
    cast_floats,
    dates_of_numbers,
    parse_dates,
    parse_numbers,
    parse_times,
    plain_numbers,
    signs_of_thousands,
)
from feduq.errors import FeduqError, Refusal, nearest, warn

Quantity = Literal["number", "date", "time"]  # a time of day or a duration is read as seconds
QUANTITIES: tuple[Quantity, ...] = get_args(Quantity)
Question = Quantity | Literal["thousands"]  # what only a whole file can settle

MISSING_WORDS: tuple[str, ...] = ("", "?", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "\\n")
# What a spreadsheet shows for a formula that failed.
MISSING_WORDS += ("#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#spill!", "#calc!", "#error!")
NO_NUMBER = ("-", "--", "–", "—", ".", "none")  # missing among numbers, but possibly a category among words
_CONVENTIONS = {"number": ("decimal", ("point", "comma")), "date": ("date_order", ("dmy", "mdy"))}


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
        self.columns: dict[str, Column] = {}
        self.plain_header = True  # see `Header.plain`
        self.typed = False  # the source names and types its columns itself
        self.durations: set[str] = set()  # the columns of seconds that the file's format has typed as durations
        self.labelled_numbers: dict[str, Floats] = {}  # by column, the codes behind a statistics program's labels
        self.given_labels: Array | None = None  # [rows], if they came beside the table
        # For a chunk, `stream_table` replaces these: what the whole file proves, and whether numbers are per cent.
        self.proven: Callable[[Question], dict[str, frozenset[int]]] = self.own_proof
        self.per_cent: dict[str, bool] = {}
        ignored = {key(name) for name in settings.ignore}
        for name, raw in columns:
            if key(name) in self.columns and key(name) not in ignored:
                raise FeduqError(f'{origin} has two columns named "{tidy(name)}". Rename one, or pass --ignore for it.')
            self.columns[key(name)] = Column(self, tidy(name), raw)

    def __len__(self) -> int:
        return len(self.row_numbers)

    def column(self, name: str) -> "Column":
        """Return the column of that name, whatever its case or padding, or refuse a name that the table lacks."""
        if key(name) not in self.columns:
            raise no_column(self.origin, name, [column.name for column in self.columns.values()])
        return self.columns[key(name)]

    def own_proof(self, quantity: Question) -> dict[str, frozenset[int]]:
        """Return, for each column that is mostly of this quantity, the conventions that its cells here prove.

        See `Parsed.proven`. For "thousands", return each column's `signs_of_thousands`.
        """
        if quantity == "thousands":
            return {name: column.signs for name, column in self.columns.items()}
        return {
            name: column.parsed(quantity).proven for name, column in self.columns.items() if column.mostly(quantity)
        }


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


def _word(text: str) -> Label:
    return {"true": True, "false": False}.get(text.lower(), tidy(text))


def _code(text: str, number: float) -> Label:
    """Return the number that a text spells, or with leading zeros those and the number."""
    if not text.startswith("0") or not (zeros := re.match(r"0+(?=[0-9])", text)):
        return plain(number)
    return code if is_padded(code := f"{zeros[0]}{plain(number)}") else plain(number)


class Column:
    """One column of a table, which is parsed on first use.

    `raw` [rows] holds text, or numbers that the file's format has typed. `stored` holds the same cells in whatever type
    a Parquet file gives them.
    """

    def __init__(self, cells: Cells, name: str, raw: pa.Array) -> None:
        self.cells, self.name, self.raw = cells, name, raw
        self.declared_categorical = pa.types.is_dictionary(raw.type)
        if self.declared_categorical:
            self.raw = raw.dictionary_decode()
        self.stored = self.raw
        self._typed = pa.types.is_integer(self.raw.type) or pa.types.is_floating(self.raw.type)
        self._judgements: dict[object, Any] = {}
        self._values: dict[Quantity, tuple[Floats, NDArray[np.bool_]]] = {}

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
        return ~np.isnan(self.parsed(quantity).readings[0][rows]) & ~self.blank[rows]

    def remembered(self, judge: Callable[["Column"], Any]) -> Any:
        """Return `judge(self)`, which is computed once for all the workers that share the column's file."""
        if judge not in self._judgements:
            self._judgements[judge] = judge(self)
        return self._judgements[judge]

    def mostly(self, quantity: Quantity) -> bool:
        """Whether more than half of the filled cells can be read as this quantity."""
        return bool(2 * self.fits(quantity).sum() > (~self.void).sum())

    def values(self, quantity: Quantity, rows: Index, advice: str) -> Floats:
        """Return the numbers or dates of `rows` as floats, with NaN where a cell is missing.

        A cell that is neither missing nor of this quantity raises an error that ends in `advice`.
        """
        if quantity == "number" and key(self.name) in self.cells.labelled_numbers:
            codes = self.cells.labelled_numbers[key(self.name)]
            marked = np.isin(codes, parse_numbers(pa.array(["", *self.missing_marks()])).readings[0])
            return np.where(self.blank | marked, np.nan, codes)[rows]
        if quantity == "number":
            self.remembered(Column._check_per_cent)
        if quantity == "number" and self._all_numbers:
            return self._reading(quantity)[rows]
        if quantity not in self._values:
            values = self._reading(quantity)
            if quantity == "date":
                values = np.where(np.isnan(values), dates_of_numbers(self._numbers.readings[0]), values)
            elif quantity == "time":
                values = np.where(np.isnan(values), self._times_of_numbers(), values)
            else:
                if is_private(self.cells.settings):  # a mix of 97% and 97 is refused here too
                    values = np.where(np.isnan(self._parse_numbers(rowwise=False).readings[0]), np.nan, values)
                if (np.isnan(values) & ~self.void).any():  # pandas writes its durations, which are numbers, with days
                    values = np.where(self._matching(" day"), self._times.readings[0], values)
            values = np.where(self.blank, np.nan, values)
            self._values[quantity] = values, np.isnan(values) & ~self.void
        values, stray = self._values[quantity]
        if stray[rows].any():
            more = int(stray.sum()) - 1
            others = f", and neither {'is 1 other cell' if more == 1 else f'are {more:,} other cells'}" if more else ""
            raise Refusal(
                f"{self.cell(int(stray.argmax()))} is not a {quantity}{others}. {advice}",
                f'Its column "{self.name}" has a cell that is not a {quantity}. {advice}',
            )
        return values[rows]

    @cached_property
    def words(self) -> tuple[list[Label], Index]:
        """The column's distinct values, and each row's index among them [rows], which is -1 for a blank cell.

        1 and 1.0 are one value. So are 0117 and 117, unless they are `twins`.
        """
        words, codes = self.spellings
        return [word if word in self.twins else without_zeros(word) for word in words] if self.padded else words, codes

    @cached_property
    def twins(self) -> set[Label]:
        """The codes that stand beside another with more or fewer leading zeros. With epsilon, no row may make one."""
        if not self.padded or is_private(self.cells.settings):
            return set()
        words = {word for word in self.spellings[0] if not isinstance(word, bool)}
        uses = Counter(map(without_zeros, words))
        return {word for word in words if uses[without_zeros(word)] > 1}

    def told_words(self, min_rows: int) -> tuple[list[Label], Index]:
        """Return `words`, but keep twins apart only if two have that many rows. A name would tell of a rarer twin."""
        words, codes = self.words
        if not self.twins or min_rows <= 1:
            return words, codes
        rows = Counter[Label]()
        for word, count in zip(words, np.bincount(codes + 1, minlength=len(words) + 1)[1:].tolist(), strict=True):
            rows[word] += count
        common = Counter(without_zeros(word) for word in self.twins if rows[word] >= min_rows)
        return [word if common[bare := without_zeros(word)] > 1 else bare for word in words], codes

    @cached_property
    def padded(self) -> bool:
        """Whether some cell is a number with leading zeros."""
        return bool(self._matching(r"^0\d").any()) and any(map(is_padded, self.spellings[0]))

    @cached_property
    def spellings(self) -> tuple[list[Label], Index]:
        """As `words`, but a number with leading zeros is always a text that has them. A model's codes match these."""
        found, codes = self._distinct
        if self._typed:
            words = [plain(value) for value in found.to_pylist()]
        else:
            numbers = np.full(len(found) + 1, np.nan)
            numbers[codes] = self._numbers.readings[0]
            pairs = zip(found.to_pylist(), numbers.tolist(), strict=False)
            words = [_word(text) if np.isnan(n) or len(text) > LONGEST_NUMBER else _code(text, n) for text, n in pairs]
        return words, np.where(self.blank, -1, codes)

    @cached_property
    def signs(self) -> frozenset[int]:
        """The column's `signs_of_thousands`."""
        return frozenset() if self._typed else signs_of_thousands(self._text)

    @cached_property
    def has_ratios(self) -> bool:
        """Whether a cell such as 1:80 or 2:1 shows that one such as 1:20 is no time either."""
        return bool((self._matching(r"^\d+:\d+$") & np.isnan(self._times.readings[0]) & ~self.blank).any())

    def cell(self, row: int) -> str:
        """Describe a cell for a message: its file, row, column and content."""
        where = f'{self.cells.origin}, row {self.cells.row_numbers[row]}, column "{self.name}"'
        return f'{where}: "{self.raw[row].as_py()!s:.60}"'

    @cached_property
    def _text(self) -> pa.Array:
        """The cells without padding, and null where a common word for missing stands.

        Typed numbers stay as they are.
        """
        if self._typed or self._floats is not None:
            return self.raw
        text = pc.utf8_trim_whitespace(self.raw)
        missing = pc.is_in(pc.ascii_lower(text), pa.array(MISSING_WORDS, text.type))
        missing = pc.and_(missing, pc.not_equal(text, "Na")).fill_null(True)  # sodium
        if pc.any(missing).as_py():
            return pc.if_else(missing, None, text)
        return self.raw if text == self.raw else text  # an equal copy would only take memory

    @cached_property
    def _floats(self) -> Floats | None:
        """The text as numbers, if every cell is a finite float as it stands."""
        values = cast_floats(self.raw)
        return values if values is not None and np.isfinite(values).all() else None

    @cached_property
    def _all_numbers(self) -> bool:
        """Whether every cell is text that has just one reading as a number, and none can stand for missing."""
        if self._typed or self._floats is None or self.missing_marks():
            return False
        return self._numbers.readings[0] is self._floats

    @cached_property
    def _distinct(self) -> tuple[pa.Array, Index]:
        encoded = self._text.dictionary_encode()
        return encoded.dictionary, encoded.indices.fill_null(-1).to_numpy().astype(np.int64)

    @cached_property
    def _numbers(self) -> Parsed:
        return self._parse_numbers(is_private(self.cells.settings))

    def _parse_numbers(self, rowwise: bool) -> Parsed:
        if self._typed:
            values = self.raw.to_numpy(zero_copy_only=False).astype(float)
            values[np.isinf(values)] = np.nan
            return Parsed((values, values))
        floats = cast_floats(self._text) if self._floats is None else self._floats
        quick = None if self.cells.settings.decimal == "comma" else plain_numbers(self._text, floats)
        return quick or parse_numbers(self._distinct[0], rowwise).take(self._distinct[1])

    @cached_property
    def _dates(self) -> Parsed:
        if self._typed or not (np.isnan(self._numbers.readings[0]) & ~self.void).any():
            nothing = np.broadcast_to(np.nan, len(self.raw))
            return Parsed((nothing, nothing))
        return parse_dates(self._distinct[0]).take(self._distinct[1])

    @cached_property
    def _times(self) -> Parsed:
        if self._typed or not (np.isnan(self._numbers.readings[0]) & ~self.void).any():
            return self._dates
        seconds = np.append(parse_times(self._distinct[0]), np.nan)[self._distinct[1]]
        return Parsed((seconds, seconds))

    def _times_of_numbers(self) -> Floats:
        """Read the numbers in a column of times: a typed duration's seconds, or a spreadsheet's share of a day."""
        numbers = self._numbers.readings[0]
        if key(self.name) in self.cells.durations:
            return numbers
        return np.where((numbers >= 0) & (numbers < 1), (numbers * DAY).round(3), np.nan)

    def _check_per_cent(self) -> None:
        """Refuse a chunk's bare numbers where an earlier chunk had per cent signs, and the other way round."""
        if self._typed or not (telling := self.fits("number") & (self._numbers.readings[0] != 0)).any():
            return
        row = int(telling.argmax())
        own = self._text[row].as_py().rstrip(")").endswith("%")
        if self.cells.per_cent.setdefault(key(self.name), own) != own:
            problem = (
                f"has {'a' if own else 'no'} per cent sign, unlike the numbers above it. Write them all in one way."
            )
            raise Refusal(f"{self.cell(row)} {problem}", f'A cell of its column "{self.name}" {problem}')

    def _matching(self, pattern: str) -> NDArray[np.bool_]:
        if self._typed:
            return np.zeros(len(self.raw), bool)
        return pc.match_substring_regex(self._text, pattern).fill_null(False).to_numpy(zero_copy_only=False)

    def missing_marks(self) -> list[str]:
        """Return the user's words for missing that apply here: "column:word", or "word" for every column."""
        own, entries = key(self.name), self.cells.settings.missing
        splits = ((entry[:at], entry[at + 1 :]) for entry in entries for at in range(len(entry)) if entry[at] == ":")
        return [word.strip() for name, word in splits if key(name) == own] + [e for e in entries if ":" not in e]

    def _among(self, words: Sequence[str]) -> NDArray[np.bool_]:
        if self._typed or not words:
            return np.zeros(len(self.raw), bool)
        wanted = pa.array([word.lower() for word in words], self._text.type)
        return pc.is_in(pc.utf8_lower(self._text), wanted).to_numpy(zero_copy_only=False)

    def _reading(self, quantity: Quantity) -> Floats:
        """Return the values [rows] by the one convention that applies, or refuse if that cannot be told.

        An ambiguous value follows what its column proves, or else the user's setting, or else what its file proves.
        With epsilon it follows the setting alone, and without one only a decimal point is taken.
        """
        cells, parsed = self.cells, self.parsed(quantity)
        first, second = parsed.readings
        if first is second:
            return first
        doubtful = (first != second) & self.fits(quantity)
        if not doubtful.any():
            return first
        setting, options = _CONVENTIONS[quantity]
        flag, private = f"--{setting.replace('_', '-')}", is_private(cells.settings)
        proof = {} if parsed.proven else cells.proven(quantity)
        proven = parsed.proven or proof.get(key(self.name), frozenset())
        if (chosen := getattr(cells.settings, setting)) is not None:
            used = options.index(chosen)
            if proven == {1 - used}:
                other, used = options[1 - used], used if private else 1 - used
                warn(
                    f'{cells.origin}: {flag} is {chosen}, but "{self.name}" has cells that only fit {other}, and none '
                    f"that only fit {chosen}. Those that fit both are read as {options[used]}. Check that column."
                )
            return parsed.readings[used]
        proven = proven or frozenset().union(*proof.values())
        open_number = len(proven) != 1 and quantity == "number" and cells.separator != ";"
        if open_number and are_decimals(cells.proven("thousands")[key(self.name)]):
            return first
        if len(proven) == 1 and (not private or options[min(proven)] == "point"):
            return parsed.readings[min(proven)]
        why = "with epsilon other rows may not decide" if private else "the file does not show"
        problem = f"can be read in two ways, and {why} which is meant. Pass {flag} {options[0]} or {flag} {options[1]}."
        raise Refusal(f"{self.cell(int(doubtful.argmax()))} {problem}", f'Its column "{self.name}" {problem}')

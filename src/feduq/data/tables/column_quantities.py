"""Reading a column as numbers, dates or times: by one convention, and with no cell left over."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from feduq.data.rows import Index
from feduq.data.tables.column_names import key
from feduq.data.tables.number_and_date_parsing import (
    DAY,
    Floats,
    are_decimals,
    dates_of_numbers,
    parse_numbers,
    times_of_dates,
)
from feduq.data.tables.parsed_column import ParsedColumn, Quantity
from feduq.errors import Refusal, warn

_CONVENTIONS = {"number": ("decimal", ("point", "comma")), "date": ("date_order", ("dmy", "mdy"))}


class ColumnQuantities(ParsedColumn):
    """A column as the values of one quantity."""

    def values(self, quantity: Quantity, rows: Index, advice: str) -> Floats:
        """Return the numbers or dates of `rows` as floats, with NaN where a cell is missing.

        A cell that is neither missing nor of this quantity raises an error that ends in `advice`.
        """
        if quantity == "number" and key(self.name) in self.cells.labelled_numbers:
            codes = self.cells.labelled_numbers[key(self.name)]
            marked = np.isin(codes, parse_numbers(pa.array(["", *self.missing_marks()])).readings[0])
            return np.where(self.blank | marked, np.nan, codes)[rows]
        if quantity == "number":
            self.remembered(ColumnQuantities._check_per_cent)
        if quantity == "number" and self._all_numbers:
            return self._reading(quantity)[rows]
        if quantity not in self._values:
            values = self._reading(quantity)
            if quantity == "date":
                values = np.where(np.isnan(values), dates_of_numbers(self._numbers.readings[0]), values)
            elif quantity == "time":
                values = np.where(np.isnan(values), self._times_of_numbers(), values)
                if (np.isnan(values) & ~self.void).any():
                    values = np.where(np.isnan(values), times_of_dates(np.fmin(*self._dates.readings)), values)
            else:
                if self.cells.private:  # a mix of 97% and 97 is refused here too
                    values = np.where(np.isnan(self._parse_numbers(rowwise=False).readings[0]), np.nan, values)
                if (np.isnan(values) & ~self.void).any():  # pandas writes its durations, which are numbers, with days
                    values = np.where(self.matching(" day"), self._times.readings[0], values)
            values = values if np.isnan(values[self.blank]).all() else np.where(self.blank, np.nan, values)
            self._values[quantity] = values, np.flatnonzero(np.isnan(values) & ~self.void)
        values, stray = self._values[quantity]
        if len(stray) and np.isin(rows, stray).any():
            more = len(stray) - 1
            others = f", and neither {'is 1 other cell' if more == 1 else f'are {more:,} other cells'}" if more else ""
            raise Refusal(
                f"{self.cell(int(stray[0]))} is not a {quantity}{others}. {advice}",
                f'Its column "{self.name}" has a cell that is not a {quantity}. {advice}',
            )
        return values[rows]

    @cached_property
    def _values(self) -> dict[Quantity, tuple[Floats, Index]]:
        """For each quantity that has been asked for, the values [rows] and the places of the cells that are none."""
        return {}

    def _times_of_numbers(self) -> Floats:
        """Read the numbers in a column of times: a typed duration's seconds, or a spreadsheet's share of a day."""
        numbers = self._numbers.readings[0]
        if key(self.name) in self.cells.durations:
            return numbers
        return np.where((numbers >= 0) & (numbers < 1), (numbers * DAY).round(3), np.nan)

    def _check_per_cent(self) -> None:
        """Refuse a chunk's bare numbers where an earlier chunk had per cent signs, and the other way round."""
        if self.typed or not (telling := self.fits("number") & (self._numbers.readings[0] != 0)).any():
            return
        row = int(telling.argmax())
        own = self._text[row].as_py().rstrip(")").endswith("%")
        if self.cells.per_cent.setdefault(key(self.name), own) != own:
            problem = (
                f"has {'a' if own else 'no'} per cent sign, unlike the numbers above it. Write them all in one way."
            )
            raise Refusal(f"{self.cell(row)} {problem}", f'A cell of its column "{self.name}" {problem}')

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
        flag, private = f"--{setting.replace('_', '-')}", cells.private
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

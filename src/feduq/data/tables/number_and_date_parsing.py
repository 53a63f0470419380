"""Parsing numbers and dates from text. Each can be written by two conventions, and some values fit both."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_TRIAL = 32  # cells that are tried before a whole column


@dataclass(frozen=True)
class Parsed:
    """A column's values by each of the two conventions, [cells] each, with NaN where a cell fits neither.

    The readings differ only where a value is ambiguous, such as 1,234 or 1/2/2020.
    """

    readings: tuple[Floats, Floats]  # decimal point and decimal comma; or day first and month first
    proven: frozenset[int] = frozenset()  # the conventions that some value fits alone

    @staticmethod
    def of(first: Floats, second: Floats) -> "Parsed":
        """Combine the results of the two conventions. A cell that fits only one has that value in both readings."""
        alone = (np.isnan(second) & ~np.isnan(first), np.isnan(first) & ~np.isnan(second))
        readings = np.where(alone[1], second, first), np.where(alone[0], first, second)
        return Parsed(readings, frozenset(which for which in (0, 1) if alone[which].any()))

    def take(self, codes: NDArray[np.int64]) -> "Parsed":
        """Return the readings at the indices `codes`. An index of -1 gives NaN."""
        first, second = (np.append(reading, np.nan)[codes] for reading in self.readings)
        return Parsed((first, second), self.proven)


def cast_floats(text: pa.Array) -> Floats | None:
    """Parse a column quickly if all its cells are floats as a program writes them, and otherwise return None."""
    try:
        pc.cast(text[:_TRIAL], pa.float64())  # a cast is slow for each cell that fails, and does not stop there
        values: Floats = pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    return values


def plain_numbers(text: pa.Array, values: Floats | None) -> Parsed | None:
    """Return the `values` that `cast_floats` gave for the text, or None if it needs `parse_numbers`."""
    if values is None:
        return None
    finite = np.isfinite(values)
    values = values if finite.all() else np.where(finite, values, np.nan)
    filled = text.drop_null()
    for some in (filled[:_TRIAL], filled[:1000]):
        if pc.any(pc.match_substring_regex(some, r"^-?0?\.|\.(\d{0,2}|\d{4,})$")).as_py():  # no mark of thousands
            return Parsed((values, values), frozenset([0]))
    return None if pc.any(pc.match_substring(text, ".")).as_py() else Parsed((values, values))


def parse_numbers(text: pa.Array, rowwise: bool = False) -> Parsed:
    """Parse numbers that may have separators of thousands, a currency sign or a per cent sign.

    Beside 97%, a bare 97 could mean either. So the rarer spelling is no number, unless cells are read `rowwise`.
    """
    text = pc.replace_substring(text, "\u2212", "-")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    text = pc.replace_substring_regex(text, r"^([+-]?)[$€£¥][\s\x{a0}]?|[\s\x{a0}]?[$€£¥]$", r"\1")
    percent = pc.ends_with(text, "%").to_numpy(zero_copy_only=False)
    text = pc.replace_substring_regex(text, r"[\s\x{a0}\x{202f}]?%$", "")
    readings = [_numbers(text, *marks) / np.where(percent, 100, 1) for marks in (".,", ",.")]
    usual = rowwise | (percent == (2 * percent.sum() > np.isfinite(np.fmax(*readings)).sum()))
    readings = [np.where(usual | (values == 0), values, np.nan) for values in readings]
    return Parsed.of(*readings)


_SIGNS = ",", r"\.\d\d0$", r"^[1-9]\d*$"


def signs_of_thousands(text: pa.Array) -> frozenset[int]:
    """Return which of these the cells have: a comma (0), a value like 1.200 (1), and one like 850 (2)."""
    return frozenset(at for at, sign in enumerate(_SIGNS) if pc.any(pc.match_substring_regex(text, sign)).as_py())


def are_decimals(signs: frozenset[int]) -> bool:
    """Whether values such as 1.234 are plain decimals, in a column with these `signs_of_thousands`.

    They are not if the column has a comma, or has 1.200 beside 850, which no program writes.
    """
    return 0 not in signs and not signs >= {1, 2}


def _numbers(text: pa.Array, decimal: str, other: str) -> Floats:
    """Parse by one convention, where `decimal` is the decimal mark and `other` may separate thousands."""
    between = rf"[{other} '’\x{{a0}}\x{{202f}}]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({between}\d{{3}})+)"
    fits = pc.match_substring_regex(text, rf"^[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$")
    bare = pc.replace_substring(pc.replace_substring_regex(text, between, ""), decimal, ".")
    values = pc.cast(pc.if_else(fits, bare, None), pa.float64()).to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


_SERIALS, _SERIAL_OF_1970 = (3654, 73051), 25569
_TIME = r"(?:[T, ]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[AaPp][Mm])? ?(?:Z|UTC|[+-]\d\d:?\d\d)?)?"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-zA-Z]*\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
_YEAR_FIRST = rf"^\d{{4}}[-/.]\d{{1,2}}[-/.]\d{{1,2}}{_TIME}$"
_NAMED = rf"^(?:[A-Za-z]+,? )?(?:{_DAY}[- ]?{_MONTH}|{_MONTH} {_DAY})[-, ]*(?:\d\d|\d{{4}}){_TIME}$"
_YEAR_LAST = rf"^(\d{{1,2}})([-/.]) ?(\d{{1,2}})[-/.] ?(\d\d|\d{{4}})({_TIME})$"


def parse_dates(text: pa.Array) -> Parsed:
    """Parse dates as days since 1970. A time zone is applied where one is written.

    A zone's abbreviation other than UTC, such as CET, may stand for several. Such a time is read as a local one.
    """
    text = pc.replace_substring_regex(text, r"(:\d\d(?:\.\d+)?(?: ?[AP]M)?) (?:[A-Z]{2,4}T|MES?Z|MSK)$", r"\1")
    cells = pd.Series(text.to_pandas(), dtype="string[pyarrow]")
    year_first, named, year_last = (
        pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)
        for pattern in (_YEAR_FIRST, _NAMED, _YEAR_LAST)
    )
    first = np.full(len(cells), np.nan)
    first[year_first] = _days(cells[year_first])
    first[named] = _days(cells[named].str.replace(r"([- ])(\d\d)$", lambda m: m[1] + _year(m[2]), regex=True))
    second = first.copy()
    if year_last.any():
        a, mark, b, year, time = (part for _, part in cells[year_last].str.extract(_YEAR_LAST).items())
        year = year.map(_year)
        for reading, day, month in ((first, a, b), (second, b, a)):
            # With the year first, a month past 12 is never taken for the day.
            spelt = year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + time
            reading[year_last] = _days(spelt.where(month.astype(int) <= 12))
        dotted = np.flatnonzero(year_last)[(mark == ".").to_numpy(bool)]
        second[dotted[~np.isnan(first[dotted])]] = np.nan  # nobody who writes dots puts the month first
    return Parsed.of(first, second)


DAY = 86_400  # seconds
_CLOCK = (
    r"(?i)^(?:(?P<days>-?\d{1,5}) days?,? \+?)?(?P<hours>\d{1,4})"
    r"(?::(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?)?"
    r"(?:[\s\x{a0}\x{202f}]?(?P<half>[ap])\.? ?m\.?)?$"
)


def parse_times(text: pa.Array) -> Floats:
    """Parse times of day, such as 21:30 and 9:30 PM, and durations, such as 2 days 01:30:00, as seconds.

    45:30 could be hours or minutes, and is neither.
    """
    found, result = pc.extract_regex(text, _CLOCK), np.full(len(text), np.nan)
    fits = found.is_valid().to_numpy(zero_copy_only=False)
    if not fits.any():
        return result
    *numbers, half = found.drop_null().flatten()
    spelt = (pc.if_else(pc.equal(own, ""), "nan", pc.replace_substring(own, ",", ".")) for own in numbers)
    days, hours, minutes, seconds = (pc.cast(own, pa.float64()).to_numpy() for own in spelt)
    morning, evening = (pc.equal(pc.ascii_lower(half), own).to_numpy(zero_copy_only=False) for own in "ap")
    valid = np.where(morning | evening, hours <= 12, ~np.isnan(seconds) | (~np.isnan(minutes) & (hours <= 24)))
    hours = np.where(morning | evening, hours % 12 + 12 * evening, hours)
    total = np.nan_to_num(np.column_stack([days, hours, minutes, seconds])) @ [DAY, 3600, 60, 1]
    result[fits] = np.where(valid, total, np.nan)
    return result


# Programs that have no type for a time of day put it on the day from which they count.
_EPOCHS = np.array(["1899-12-30", "1899-12-31", "1900-01-01", "1904-01-01", "1960-01-01", "1970-01-01"], "M8[D]")


def times_of_dates(days: Floats) -> Floats:
    """Read the time stamps in a column of times, such as Stata's 1960-01-01 21:30, as seconds. Other days give NaN."""
    return np.where(np.isin(np.floor(days), _EPOCHS.astype(float)), (days % 1 * DAY).round(3), np.nan)


def spelt_time(seconds: float) -> str:
    """Return a time of day or a duration in a form that `parse_times` reads."""
    days, rest = divmod(round(seconds), DAY)
    return f"{days} days " * bool(days) + f"{rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


def dates_of_numbers(numbers: Floats) -> Floats:
    """Read the numbers in a column of dates, such as 20210120 or a spreadsheet's 44216, as days since 1970.

    A spreadsheet's count of days is taken from 1910 to 2099, so that a bare year is no date. Other numbers give NaN.
    """
    days = np.where((_SERIALS[0] <= numbers) & (numbers < _SERIALS[1]), numbers - _SERIAL_OF_1970, np.nan)
    compact = (numbers >= 1e7) & (numbers < 1e8) & (numbers == np.round(numbers))
    days[compact] = _days(pd.Series(numbers[compact].astype(np.int64)).astype(str), ["%Y%m%d"])
    return days


def _year(digits: str) -> str:
    """Return a year in four digits. Two digits are read as spreadsheets read them: 1930 to 2029."""
    return digits if len(digits) == 4 else ("20" if digits < "30" else "19") + digits


def _days(cells: pd.Series, forms: Sequence[str] = ("ISO8601", "mixed")) -> Floats:
    """Parse each cell by the first form that fits. ISO 8601 comes first, since it is quick."""
    days = np.full(len(cells), np.nan)
    for form in forms:
        if not (rest := np.isnan(days)).any():
            break
        times = pd.to_datetime(cells[rest], format=form, errors="coerce", utc=True)
        days[rest] = (times - pd.Timestamp(0, tz="UTC").as_unit("s")).dt.total_seconds() / 86400
    return days

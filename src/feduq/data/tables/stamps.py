"""Reading a log's time stamps, which may be spread over columns: a date and an hour, or a year, a month and a day."""

import re
from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Array
from feduq.data.tables.cells import Cells, Column
from feduq.data.tables.column_names import key
from feduq.data.tables.counters import counts_time
from feduq.data.tables.identifiers import holds_times, spoken
from feduq.data.tables.number_and_date_parsing import DAY, dates_of_numbers

# The names of each part, and its least and its greatest value.
PARTS = {
    "year": ("year|yr|yyyy|jahr|ann[ée]e|a[ñn]o|anno|jaar", 1900, 2200),
    "month": ("month|mnth|mon?|monat|mois|mes|mese|maand", 1, 12),
    "day": ("day|dom|dd|dy|day of month|tag|jour|d[ií]a|giorno|dag", 1, 31),
    "hour": ("hour|hr|hh|hour of day|stunde|heure|h?ora|uur", 0, 24),
    "minute": ("minute|min|minuto|minuut", 0, 59),
    "second": ("second|sec|ss|sekunde|seconde|segundo", 0, 60),
}
_DATE = re.compile(r"date|day|datum|fecha|\b(dt|data|tag|jour)\b")
_TIME_OF_DAY = re.compile(r"\b(time( ?stamp)?|clock|tod|hour|hr|(uhr)?zeit|heure|h?ora|tijd)\b")
_FILLERS = {"of", "day", "local", "utc", "gmt", "hh", "mm", "ss"}
_STAMP = re.compile(r"^(ts|dt|dteday|utc|unix|stamp|date ?time|unix ?time|zeit(stempel)?|datum|fecha)\b")
_VALID = 0.9  # of a part's cells
_ADVICE = "Correct it, or name another column with time."


@dataclass(frozen=True, eq=False)
class Stamps:
    """The time of each row, with NaN where it has none."""

    values: Array  # [N], in days if they are `dates`
    columns: tuple[Column, ...]  # from which they are read, the largest unit first
    dates: bool = True  # or else numbers in a unit of their own
    wraps: bool = False  # they are times of day without a date


def names_a_time(name: str) -> bool:
    """Whether the name is that of a time or a time stamp."""
    return counts_time(name) or bool(_STAMP.search(spoken(name)))


def part_named(name: str) -> str | None:
    """Return the one of `PARTS` that the name stands for, as hr does for the hour."""
    return next((part for part, (names, _, _) in PARTS.items() if re.fullmatch(names, spoken(name))), None)


def stamps_of(column: Column) -> Stamps | None:
    """Return the time that the column gives, together with the columns that complete it. Words give None.

    Those others are known by their names, so that any stretch of a log is read as the whole is.
    """
    return column.cells.remembered(_stamps, column)


def holds_days(column: Column) -> bool:
    """Whether the column by itself holds dates, which may be written as 20230131."""
    return column.mostly("date") or column.remembered(_compact_dates) is not None


def holds_serial_days(column: Column) -> bool:
    """Whether the numbers may be a spreadsheet's count of days."""
    numbers = column.parsed("number").readings[0][column.fits("number")]
    return bool(numbers.max() < 1e7 and np.isfinite(dates_of_numbers(numbers)).all())


def zone_counts(column: Column) -> tuple[int, int]:
    """Count the dates that are written without a time zone, and those with one."""
    if not column.mostly("date"):
        return 0, 0
    zoned = int((column.matching(r":\d\d(\.\d+)? ?([AaPp][Mm])? ?(Z|UTC|[+-]\d\d:?\d\d)$") & ~column.blank).sum())
    return max(0, int(column.fits("date").sum()) - zoned), zoned


def _stamps(cells: Cells, column: Column) -> Stamps | None:
    if holds_days(column):
        return _with_clock(_days(column))
    if (calendar := cells.remembered(_calendar)) and column in calendar.columns[1:]:
        return _with_clock(calendar) if len(calendar.columns) > 2 else calendar
    dated = (_days(own) for own in _free(cells) if _DATE.search(spoken(own.name)) and holds_days(own))
    if column.mostly("time") or part_named(column.name):
        for days in (*dated, *([calendar] if calendar and len(calendar.columns) > 2 else [])):
            if column in (joined := _with_clock(days)).columns and _is_the_rows_date(days):
                return joined
    if (clock := _hours(cells)) and column is clock.columns[0]:
        return clock
    if holds_times(column):
        return _times(column)
    if column.mostly("number") or column.void.all():
        return Stamps(column.values("number", np.arange(len(cells)), _ADVICE), (column,), dates=False)
    return None


def _is_the_rows_date(days: Stamps) -> bool:
    """Whether a time of day that is taken as the time belongs to this date, and not only stands beside it."""
    return len(days.columns) > 1 or set(spoken(days.columns[0].name).split()) <= {"date", "datum", "fecha", *_FILLERS}


def _free(cells: Cells) -> list[Column]:
    return [cells.columns[name] for name in sorted(cells.columns.keys() - {key(cells.settings.target or "")})]


def _days(column: Column) -> Stamps:
    dates = column.mostly("date")
    values = column.values("date", np.arange(len(column.raw)), _ADVICE) if dates else column.remembered(_compact_dates)
    return Stamps(values, (column,))


def _times(column: Column) -> Stamps:
    values = column.values("time", np.arange(len(column.raw)), _ADVICE) / DAY
    return Stamps(values, (column,), wraps=not (values > 1).any())


def _with_clock(days: Stamps) -> Stamps:
    """Add the time of day to whole days, from a column such as Time, "Reading time" beside "Reading date", or Hour."""
    name, cells = spoken(days.columns[-1].name), days.columns[0].cells
    if (days.values % 1 > 0).any() or not (len(days.columns) > 1 or _DATE.search(name) or names_a_time(name)):
        return days

    def belongs(column: Column) -> bool:
        rest, found = _TIME_OF_DAY.subn("", spoken(column.name))
        return bool(found) and set(rest.split()) <= {*name.split(), *_FILLERS} and holds_times(column)

    clock = next((own for own in map(_times, filter(belongs, _free(cells))) if own.wraps), None) or _hours(cells)
    return Stamps(days.values + clock.values, days.columns + clock.columns) if clock else days


def _parts(cells: Cells, *parts: str) -> dict[Column, Array]:
    """Return the columns of these parts with their values, up to the first that the table lacks."""
    found = {}
    for part in parts:
        _, least, most = PARTS[part]
        for column in _free(cells):
            if part_named(column.name) == part and column.mostly("number"):
                values = np.where(column.blank, np.nan, column.parsed("number").readings[0])
                if (valid := (least <= values) & (values <= most)).sum() > _VALID * np.isfinite(values).sum():
                    found[column] = np.where(valid, values, np.nan)
                    break
        else:
            break
    return found


def _hours(cells: Cells) -> Stamps | None:
    parts = _parts(cells, "hour", "minute", "second")
    days = [own / count for own, count in zip(parts.values(), (24, 24 * 60, DAY), strict=False)]
    return Stamps(np.sum(days, 0), tuple(parts), wraps=True) if parts else None


def _calendar(cells: Cells) -> Stamps | None:
    parts = _parts(cells, "year", "month", "day")
    return Stamps(_since_1970(*parts.values()), tuple(parts)) if len(parts) > 1 else None


def _since_1970(year: Array, month: Array, day: Array | float = 1.0) -> Array:
    months = (year - 1970) * 12 + month - 1
    first = np.nan_to_num(months).astype(np.int64).astype("datetime64[M]").astype("datetime64[D]").astype(float)
    return np.where(np.isnan(months), np.nan, first + day - 1)


def _compact_dates(column: Column) -> Array | None:
    """Read a column that is named like a time as days, if its numbers are such as 20230131 or 20230131050000."""
    if not (names_a_time(column.name) and column.mostly("number")):
        return None
    numbers = np.where(column.blank, np.nan, column.parsed("number").readings[0])
    digits = len(f"{np.nanmedian(numbers):.0f}")
    if digits not in (8, 10, 12, 14) or (numbers % 1 > 0).any():
        return None
    year, rest = np.divmod(numbers * 10.0 ** (14 - digits), 1e10)
    parts = [year, *(rest // 100**place % 100 for place in range(4, -1, -1))]
    ranges = zip(parts, PARTS.values(), strict=True)
    valid = np.all([(least <= own) & (own <= most) for own, (_, least, most) in ranges], 0)
    if valid.sum() <= _VALID * np.isfinite(numbers).sum():
        return None
    values = np.where(valid, parts, np.nan)
    return np.asarray(_since_1970(*values[:3]) + np.array([3600, 60, 1]) @ values[3:] / DAY)

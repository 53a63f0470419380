"""Finding the column that gives a log's time, where none is named."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Cells, Column
from feduq.data.tables.column_names import key
from feduq.data.tables.counters import calendar_ends
from feduq.data.tables.identifiers import holds_times, spoken
from feduq.data.tables.parsed_column import QUANTITIES
from feduq.data.tables.stamps import holds_days, names_a_time, part_named, stamps_of
from feduq.data.tables.unit_columns import as_numbers, time_order, unit_values
from feduq.errors import Refusal

_STEADY = 0.9  # the share of its steps that go one way, in a column that orders the rows whatever its name
_UNIX = 1e9, 2.2e9  # the seconds since 1970 from 2001 to 2039
_PLAINLY_TIME = re.compile(r"ts|date|time|date ?time|time ?stamp")


def likeliest_time(cells: Cells, codes: Index, series: tuple[str, ...]) -> Column | None:
    """Return the first column that moves on in most rows, or is named as the rows' date and moves at all.

    `codes` [N] numbers the series that the columns `series` make.
    """
    settings, first = cells.settings, None
    others = set(map(key, filter(None, (settings.target, *series, *settings.ignore, *settings.categorical))))
    for column in _candidates([cells.columns[name] for name in sorted(cells.columns.keys() - others)], codes):
        times = stamps.values if (stamps := stamps_of(column)) else np.zeros(len(codes))
        order = slice(None) if stamps and stamps.wraps else np.argsort(times)
        moves = _steps(times[order], codes[order]) != 0
        if moves.any() and (2 * moves.sum() > len(moves) or not time_order(column.name, False)[0]):
            return column
        if first is None or (moves.any() and not first[1]):
            first = column, moves.any()
    return first[0] if first else None


def check_no_unread_time(cells: Cells) -> None:
    """Refuse a log in which no time was found, if a column is plainly named as one."""
    settings = cells.settings
    named = set(map(key, filter(None, (settings.target, settings.group, *settings.ignore, *settings.categorical))))
    for name, column in cells.columns.items():
        if name in named or not _PLAINLY_TIME.fullmatch(spoken(column.name)):
            continue
        if not any(map(column.mostly, QUANTITIES)) and 2 * column.matching(r"\d").sum() > len(cells):
            problem = (
                f'"{column.name}" seems to be the time, but cannot be read. Write it as 2024-01-31 13:00:00. If the '
                "rows are evenly spaced and the oldest is first, you may pass --ignore for it."
            )
            raise Refusal(f"{cells.origin}: {problem}", f"Its column {problem}")


def direction(days: Array, codes: Index) -> int:
    """Return 1 if times of day run forwards through the file, -1 if they run backwards, and else 0."""
    steps = (_steps(days, codes) + 0.5) % 1 - 0.5
    ways = np.sign(steps[np.abs(steps) > 1e-12])
    return int(np.sign(ways.mean())) if len(ways) and abs(ways.mean()) >= 2 * _STEADY - 1 else 0


def _candidates(free: list[Column], codes: Index) -> Iterator[Column]:
    """Yield the dates, the finest first, then a day of the calendar, the counters, and the times of day."""

    def dates_rows(column: Column) -> bool:
        own = _steps(as_numbers(column), codes)
        return names_a_time(column.name) or bool(own.all() or max(np.mean(own >= 0), np.mean(own <= 0)) >= _STEADY)

    dates = [own for own in free if own.mostly("date") and own.remembered(unit_values) and dates_rows(own)]
    yield from sorted(dates, key=lambda own: (-own.remembered(unit_values), time_order(own.name, False)))
    numbers = [own for own in free if own.mostly("number")]
    yield from (own for own in numbers if holds_days(own) and np.ptp(as_numbers(own)[~own.void]) > 0)
    parts = {own: found for own in numbers if part_named(own.name) and (found := stamps_of(own)) and found.dates}
    for size in (2, 1):  # by its day, or else by its month
        yield from (own for own, found in parts.items() if not found.wraps and own in found.columns[size : size + 1])
    yield from (own for own in numbers if own not in parts and not holds_days(own) and _counts_on(own, codes))
    for own in (*(own for own in free if names_a_time(own.name) and holds_times(own)), *parts):
        if (found := stamps_of(own)) and (
            (len(found.columns) > 1 and not found.wraps) or direction(found.values, codes)
        ):
            yield own


def _counts_on(column: Column, codes: Index) -> bool:
    """Whether the numbers are named like a time or look like Unix time, and run one way. Both need no order."""
    values = as_numbers(column)
    low, high = np.nanmin(values), np.nanmax(values)
    unix = any(_UNIX[0] * unit <= low < high <= _UNIX[1] * unit for unit in (1, 1e3, 1e6, 1e9))
    named = names_a_time(column.name) and all(high > end for end in calendar_ends(column.name))
    if unix == named:
        return unix
    own = _steps(values, codes)
    return bool(2 * np.count_nonzero(own) > len(own) and ((own >= 0).all() or (own <= 0).all()))


def _steps(values: Array, codes: Index) -> Array:
    return np.asarray(pd.Series(values).groupby(codes).diff().dropna())

"""Putting the rows of a log in time order, and dividing them into recordings.

A series is the rows of one file that share their group and their worker. A pause in its time begins a new recording.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from feduq.config.settings import DataSettings
from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Cells, Column
from feduq.data.tables.column_names import key
from feduq.data.tables.stamps import stamps_of
from feduq.data.tables.time_search import direction, likeliest_time
from feduq.data.tables.unit_columns import as_numbers
from feduq.errors import Refusal

PAUSE = 4.5  # times a long step, beyond which one is a pause. So a few lost rows are none, and nor is a weekend.
_MANY_TIES = 0.1  # of the rows
_MOST_PAIRS = 2000
_YOUNG = 0.05  # of the greatest age, at which a series may begin


@dataclass(frozen=True)
class Windows:
    """Windows as stretches of the rows that they cover, each of which is listed once."""

    rows: Index  # of the table, in time order
    last: Index  # [N], the index in `rows` at which each window ends
    length: Index  # [N], which is short of a whole window at the start of a recording

    def places(self, window: int) -> Index:
        """Return each window's indices in `rows`, [N, window]. A short one repeats its first row."""
        return self.last[:, None] - np.minimum(np.arange(window)[::-1], self.length[:, None] - 1)

    def count(self, marks: Array, skip: int = 0) -> Index:
        """Count the marked ones among `rows` in each window, [N], after its first `skip`."""
        before = np.concatenate([[0], marks.cumsum()])
        return np.asarray(before[self.last + 1] - before[self.last + 1 - self.length + skip])


@dataclass(frozen=True, eq=False)
class Series:
    """Where each row of a table stands in its series and in its recording."""

    order: Index  # the rows, series by series and in time order
    place: Index  # each row's index in `order`
    position: Index  # the number of rows before each in its series
    length: Index  # the number of rows in each row's series
    rank: Index  # the number of rows before each in its recording
    time: Column | None  # that orders the rows
    times: Array  # of each row, or 0 without that column
    steps: Array  # the time since the row before, or 0 for the first of a series
    shared: Index  # the number of rows so far that have each row's time. A row without one has 0

    @property
    def origin(self) -> Index:
        """For each row, the place of its series' first row, which also numbers the series."""
        return self.place - self.position

    @property
    def time_columns(self) -> tuple[Column, ...]:
        """The columns from which the times are read."""
        return stamps.columns if self.time and (stamps := stamps_of(self.time)) else ()

    @property
    def dates(self) -> bool:
        """Whether the times are in days, and not in a unit of their column's own."""
        return bool(self.time and (stamps := stamps_of(self.time)) and stamps.dates)

    @cached_property
    def finished(self) -> Index:
        """For a row at a new time, the number of rows at the time before, and else 0.

        A recording may begin among the rows of one time, so its first time gives 0 too.
        """
        before = self.shared[self.order[self.place - 1]]
        return np.where((self.steps > 0) & (self.rank > before), before, 0)

    def windows(self, last: Index, window: int) -> Windows:
        """Return the windows that end at these rows."""
        length = np.minimum(self.rank[last] + 1, window)
        ends, first, inverse = np.unique(self.place[last], return_index=True, return_inverse=True)
        new = np.minimum(length[first], np.diff(ends, prepend=-1))  # rows that no earlier window has
        stops = new.cumsum()
        return Windows(self.order[np.repeat(ends + 1 - stops, new) + np.arange(new.sum())], stops[inverse] - 1, length)


def series_columns(settings: DataSettings) -> tuple[str, ...]:
    """Return the columns at whose changes a window must end."""
    return tuple(filter(None, (settings.group, settings.worker_column)))


def series_of(cells: Cells, columns: Sequence[str], time: str | None, window: int, pause: float = 0.0) -> Series:
    """Return the series that those of the columns which the table has divide it into.

    Rows are ordered by their `time_column`, and those of one time stay in the file's order. A step of more than `pause`
    begins a recording. With 0, that length follows from the table's own steps.
    """
    names, clock = _keys(cells, columns), time_column(cells, columns, time)
    whole = cells.remembered(_ordered, names, clock)
    return cells.remembered(_with_pauses, whole, pause or cells.remembered(_own_pause, whole, window))


def _ordered(cells: Cells, columns: tuple[str, ...], clock: Column | None) -> Series:
    codes = _codes(cells, columns)
    times, known = _times(clock, codes) if clock else (np.zeros(len(cells)), np.zeros(len(cells), bool))
    place = np.argsort(order := np.lexsort((times, codes)))
    position = place - np.searchsorted(codes[order], codes)
    steps = np.where(position > 0, times - times[order[place - 1]], 0)
    if clock and np.sum((steps == 0) & (position > 0)) > _MANY_TIES * len(cells):
        _check_ties(clock, codes, order)
    so_far = known[order].cumsum()
    earlier = np.maximum.accumulate(np.where(((steps > 0) | (position == 0))[order], so_far - known[order], 0))
    shared = (so_far - earlier)[place] * known
    return Series(order, place, position, np.bincount(codes)[codes], position, clock, times, steps, shared)


def _own_pause(cells: Cells, series: Series, window: int) -> float:
    steps = series.steps[series.steps > 0]
    return PAUSE * float(np.quantile(steps, long_step(window), method="lower")) if len(steps) else 0.0


def _with_pauses(cells: Cells, series: Series, pause: float) -> Series:
    if not (paused := series.steps > pause).any():
        return series
    starts = np.where(paused | (series.position == 0), series.place, 0)[series.order]
    return replace(series, rank=series.place - np.maximum.accumulate(starts)[series.place])


def own_series(cells: Cells) -> Series:
    """Return the series by the settings that the table was read with."""
    settings = cells.settings
    return series_of(cells, series_columns(settings), settings.time, settings.window or 2)


def long_step(window: int) -> float:
    """Return the quantile of the steps that counts as a long one. What comes once in every window is no pause."""
    return min(0.9, 1 - 1 / window)


def time_column(cells: Cells, columns: Sequence[str], time: str | None) -> Column | None:
    """Return the column that orders the rows: the named one, or else the likeliest."""
    named = time and cells.columns.get(key(time))
    return named or cells.remembered(_likeliest_time, _keys(cells, columns))


def _likeliest_time(cells: Cells, columns: tuple[str, ...]) -> Column | None:
    return likeliest_time(cells, _codes(cells, columns), columns)


def is_age(column: Column) -> bool:
    """Whether the time begins anew near 0 in each of several groups, as an engine's cycles do."""
    group = column.cells.settings.group
    if not (group and column.mostly("number")):
        return False
    spans = pd.Series(as_numbers(column)).groupby(_codes(column.cells, [group])).agg(["min", "max"])
    return len(spans) > 1 and bool(abs(spans["min"].median()) <= _YOUNG * spans["max"].max())


def _keys(cells: Cells, columns: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name in map(key, columns) if name in cells.columns)


def _codes(cells: Cells, columns: Sequence[str]) -> Index:
    """Number each row's series, [N]."""
    codes = np.zeros(len(cells), np.int64)
    for name in _keys(cells, columns):
        words, places = cells.columns[name].words
        own = pd.factorize(np.array([*words, ""], object))[0][places]  # 1 and 1.0 are one value; a blank is at -1
        codes = pd.factorize(codes * (len(cells) + 1) + own)[0]
    return codes


def _times(clock: Column, codes: Index) -> tuple[Array, Array]:
    """Return each row's time and whether it has one, [N] each. A row without one takes its neighbour's in the file."""
    if not (stamps := stamps_of(clock)):
        problem = f'"{clock.name}" holds neither dates, times nor numbers. Name another column with time.'
        raise Refusal(f"{clock.cells.origin}: {problem}", problem)
    times = pd.Series(stamps.values)
    times = times.groupby(codes).ffill().groupby(codes).bfill().fillna(0) if times.hasnans else times
    if stamps.wraps and (way := direction(stamps.values, codes)):  # a step against the way has passed midnight
        times = times + way * (way * times.groupby(codes).diff() < 0).groupby(codes).cumsum()
    return np.asarray(times), ~np.isnan(stamps.values)


def _check_ties(clock: Column, codes: Index, order: Index) -> None:
    """Refuse a table in which many rows share a time, if sorting makes neighbours of rows that are less alike.

    That happens where such rows run backwards, or come from several machines.
    """
    cells = clock.cells

    def neighbours(rows: Index) -> Index:
        pairs = np.minimum(rows[:-1], rows[1:]) * len(cells) + np.maximum(rows[:-1], rows[1:])
        return pairs[codes[rows[:-1]] == codes[rows[1:]]]

    before, after = neighbours(np.argsort(codes, kind="stable")), neighbours(order)
    parted, joined = (np.setdiff1d(*sides)[:_MOST_PAIRS] for sides in ((before, after), (after, before)))
    votes = 0
    for column in cells.columns.values() if len(parted) else ():
        if column is not clock and column.mostly("number"):
            values = as_numbers(column)
            old, new = (pd.Series(values[own // len(cells)] - values[own % len(cells)]) for own in (parted, joined))
            votes += int(new.abs().mean() > 2 * old.abs().mean()) - int(old.abs().mean() > 2 * new.abs().mean())
    if votes > 0:
        problem = (
            f'rows that share a "{clock.name}" seem to run backwards, or to come from several recordings. Put the '
            "oldest row first, and name the column that tells recordings apart as group."
        )
        raise Refusal(f"{cells.origin}: {problem}", f"Its {problem}")

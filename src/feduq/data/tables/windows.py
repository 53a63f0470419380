"""Cutting a table in time order into windows.

A window is known by its last row, which gives its label. A series is the rows of one file that share their group and
their worker, and no window leaves its series.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from feduq.config.settings import DataSettings
from feduq.data.rows import Index, Rows
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table
from feduq.errors import Refusal, warn

_WINDOWS_IN_A_BLOCK = 4  # end to end


@dataclass(frozen=True)
class Series:
    """Where each row of a table stands in its series."""

    order: Index  # the rows, series by series
    place: Index  # each row's index in `order`
    rank: Index  # the number of rows before each in its series
    length: Index  # the number of rows in each row's series

    def windows(self, last: Index, window: int) -> Index:
        """Return the rows of each window, [N, window]. Where a series has too few, its first row is repeated."""
        back = np.minimum(np.arange(window)[::-1], self.rank[last, None])
        return self.order[self.place[last, None] - back]


_KNOWN: WeakKeyDictionary[Cells, dict[tuple[str, ...], Series]] = WeakKeyDictionary()


def series_of(cells: Cells, columns: Sequence[str]) -> Series:
    """Return the series that those of the columns which the table has divide it into."""
    present, known = tuple(name for name in map(key, columns) if name in cells.columns), _KNOWN.setdefault(cells, {})
    if present not in known:
        codes = np.zeros(len(cells), np.int64)
        for name in present:
            words, places = cells.columns[name].words
            own = pd.factorize(np.array([*words, ""], object))[0][places]  # 1 and 1.0 are one value; a blank is at -1
            codes = pd.factorize(codes * (len(cells) + 1) + own)[0]
        order = np.argsort(codes, kind="stable")
        place = np.argsort(order)
        known[present] = Series(order, place, place - np.searchsorted(codes[order], codes), np.bincount(codes)[codes])
    return known[present]


def series_columns(settings: DataSettings) -> tuple[str, ...]:
    """Return the columns at whose changes a window must end."""
    return tuple(filter(None, (settings.group, settings.worker_column)))


def windowed(rows: Rows, settings: DataSettings, split: bool) -> Rows:
    """Return the rows that end a whole window, about `stride` apart. Without the setting `window`, return all.

    Rows that will be `split`, and have no groups, are put in blocks that count as groups. A window that lies in two
    blocks is left out, so that no split has overlapping windows on both sides.
    """
    if not (window := settings.window):
        return rows
    if not isinstance(table := rows.x, Table):
        raise Refusal(f"window cuts a table, but {rows.origin} is none.", "window cuts a table, but it holds none.")
    series, stride = series_of(table.cells, series_columns(settings)), settings.stride or max(1, window // 2)
    warn_of_disorder(table.cells, series)
    start = series.rank[table.rows] - (window - 1)  # of each row's window, in its series
    origin = series.place[table.rows] - series.rank[table.rows]  # of its series, in the order
    kept = np.flatnonzero(start >= 0)
    kept = kept[np.unique((origin + start // stride)[kept], return_index=True)[1]]
    if stride >= window:  # rows without a target can shift a window into the next
        kept = kept[np.diff((origin + start)[kept], prepend=-window) >= window]
    elif split and rows.groups is None:
        block = stride * -(-_WINDOWS_IN_A_BLOCK * window // stride)
        kept = kept[start[kept] % block + window <= block]
        # A block's number sets its lot. It follows from its series alone, so a worker finds it again in its own file.
        rows = replace(rows, groups=series.length[table.rows] ** 2 + start // block)
    if not len(kept):
        problem = f"has no series of {window:,} rows that ends in a usable one. Lower window."
        raise Refusal(f"{rows.origin} {problem}", f"It {problem}")
    if (short := series.length < window).any():
        warn(
            f"{rows.origin}: {short.sum():,} rows are left out, since their group or worker has fewer than a window's "
            f"{window:,}."
        )
    return rows.take(np.sort(kept))


def warn_of_disorder(cells: Cells, series: Series) -> None:
    """Warn if the table has dates, and none of those columns rises through each series."""
    dates = [column for column in cells.columns.values() if column.mostly("date")]
    later = series.rank[series.order][1:] > 0
    falls = [min((np.diff(own[series.order])[later] < 0).sum() for own in c.parsed("date").readings) for c in dates]
    if dates and min(falls):
        warn(
            f'{cells.origin}: windows follow the order of the rows, but "{dates[0].name}" goes back in time. Sort the '
            "rows, and name the column that tells recordings apart as group."
        )

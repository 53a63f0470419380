"""Choosing the windows of a log that train a model or judge it.

A window is known by its last row. Its label is that row's, or under `horizon` that of a later row of its recording.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from feduq.config.settings import DataSettings
from feduq.data.labels import positions
from feduq.data.row_keys import mixed
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.recordings import Series, series_columns, series_of
from feduq.data.tables.table import Table
from feduq.data.tables.time_search import check_no_unread_time
from feduq.errors import Refusal, warn

_WINDOWS_IN_A_BLOCK, _BLOCKS = 4, 50  # the fewest, end to end; and the blocks of a long series
_MOST_WINDOWS = 250_000  # of a table, or up to twice as many
_DENSITY = 1500  # a series has a window at every row while a window times the root of its rows is below twice this


def windowed(rows: Rows, settings: DataSettings, split: bool) -> Rows:
    """Return the rows that end a whole window. Without the setting `window`, return all.

    Rows that will be `split` are thinned out where they are many. If they have no groups, they are put in blocks that
    count as groups. A window that lies in two is left out, so that no split has overlapping windows on both sides.
    """
    if not (window := settings.window):
        return rows
    if not isinstance(table := rows.x, Table):
        raise Refusal(f"window cuts a table, but {rows.origin} is none.", "window cuts a table, but it holds none.")
    if settings.rows_ahead and table.cells.given_labels is not None:
        raise Refusal("horizon reads the target's own past. Pass one table, and name its column with target.")
    series = series_of(table.cells, series_columns(settings), settings.time, window)
    if split and not series.time:
        check_no_unread_time(table.cells)
    ahead = settings.rows_ahead * (rows.y is not None)
    span = window + ahead
    start = series.position[table.rows] - (span - 1)  # of each row's window, in its series
    kept = np.flatnonzero(series.rank[table.rows] >= span - 1)
    if split:
        kept = kept[_thinned(series, table.rows[kept], start[kept], span, settings)]
    if split and rows.groups is None and (settings.stride or 0) < span:
        length = series.length[table.rows]
        first, last = (_block(start + offset, length, span, settings.stride) for offset in (0, span - 1))
        kept = kept[(first == last)[kept]]
        # A block's number sets its lot. It follows from its series alone, so a worker finds it again in its own file.
        rows = replace(rows, groups=length**2 + first)
    if not len(kept):
        paused = f' A pause in "{series.time.name}" ends one.' if series.time and _has_pauses(series) else ""
        problem = f"has no recording of {span:,} rows that ends in a usable one.{paused} Lower window."
        raise Refusal(f"{rows.origin} {problem}", f"It {problem}")
    recording = series.place - series.rank
    if short := int(np.sum(np.bincount(recording)[recording] < span)):
        warn(f"{rows.origin}: {short:,} rows are left out, since their recording has fewer than a window's {span:,}.")
    rows = rows.take(np.sort(kept) if settings.stride else kept[np.argsort(series.place[table.rows[kept]])])
    return replace(rows, x=replace(rows.x, rows=series.order[series.place[rows.x.rows] - ahead]))


def _has_pauses(series: Series) -> bool:
    return bool((series.rank < series.position).any())


def _thinned(series: Series, rows: Index, start: Index, span: int, settings: DataSettings) -> Index:
    """Return the indices of those windows that train: one in each stride.

    A stride that the user names takes the first. Otherwise it is any, since a fixed one may keep step with the day.
    """
    window, origin = settings.window or 0, series.origin[rows]
    if stride := settings.stride:
        order = np.argsort(origin + start)
        kept = order[np.unique((origin + start // stride)[order], return_index=True)[1]]
        # Rows without a target can shift a window into the next.
        return kept[np.diff((origin + start)[kept], prepend=-span) >= span] if stride >= span else kept
    # Under epsilon a row pays for each of its windows.
    wanted = window if is_private(settings) else window * np.sqrt(series.length[rows]) / _DENSITY
    strides = np.clip(wanted, max(1, len(series.order) // _MOST_WINDOWS), max(1, window // 2)).astype(np.int64)
    order = np.argsort(_scrambled(start + series.length[rows] ** 2))
    return order[np.unique((origin + start // strides)[order], return_index=True)[1]]


def _block(position: Index, length: Index, span: int, stride: int | None) -> Index:
    """Return the block that each position lies in. Without a `stride` the blocks' lengths vary, for the same reason."""
    if stride:
        return position // (stride * -(-_WINDOWS_IN_A_BLOCK * span // stride))
    size = np.maximum(_WINDOWS_IN_A_BLOCK * span, length // _BLOCKS)
    number = position // size
    return number - (position % size < _scrambled(number) % size * (number > 0))


def _scrambled(numbers: Index) -> Index:
    return (mixed(numbers.astype(np.uint64)) >> np.uint64(1)).astype(np.int64)


def last_known(cells: Cells, series: Series, numeric: bool) -> Array:
    """Return the latest label at or before each row in its series, [rows]. Where there is none it is NaN."""
    settings, everything = cells.settings, np.arange(len(cells))
    target = cells.column(settings.target or "")
    if numeric:
        labels, absent = target.values("number", everything, "Correct it."), target.void
    else:
        words, codes = target.words
        labels, absent = np.array([*words, ""], object)[codes], target.blank
    known = pd.Series(np.where(absent, np.nan, everything)[series.order])
    latest = known.groupby(series.origin[series.order]).ffill().to_numpy()[series.place]
    found = labels[latest[some := ~np.isnan(latest)].astype(np.int64)]
    result = np.full(len(cells), np.nan, labels.dtype)
    result[some] = 1.0 * (positions(found, settings.positive) >= 0) if settings.positive else found
    return result

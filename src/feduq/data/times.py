"""The time of a table's rows: on the clock that all workers share, or else by their position in a recording."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from feduq.data.rows import Array, Rows
from feduq.data.tables.recordings import own_series
from feduq.data.tables.table import Table
from feduq.errors import Refusal

STRETCHES = 20  # between the cuts of a clock, which so meet four or five folds and every share on the grid


@dataclass(frozen=True)
class Clock:
    """A column of times, and the cuts that divide all workers' rows into stretches of equal size."""

    column: str
    dates: bool  # or else numbers
    cuts: tuple[float, ...] = ()  # rising, from about the first time to about the last
    later: tuple[tuple[float, ...], ...] = ()  # the cuts of each period that a further training has added

    def __post_init__(self) -> None:
        """Raise ValueError for cuts that no job makes, so that a site rejects a request with them."""
        for cuts in (self.cuts, *self.later) if self.cuts else ():
            rising = len(cuts) == STRETCHES + 1 and (np.diff(cuts) >= 0).all() and cuts[0] < cuts[-1]
            if not (rising and np.isfinite(cuts).all()):
                raise ValueError("the cuts of time do not rise")

    def times(self, rows: Rows) -> Array:
        """Return each row's time, [N], with NaN where it has none."""
        table = _table(rows)
        advice = "Correct it, or name another column with time."
        return table.cells.column(self.column).values("date" if self.dates else "number", table.rows, advice)

    def ages(self, rows: Rows) -> Array:
        """Return the share of its period's rows that are later than each, [N], by the cuts, or NaN without a time.

        Beyond a period's cuts the clock is mirrored, so that other times also fall into unbroken stretches.
        """
        times = self.times(rows)
        if not self.cuts:
            return share_later(times)
        ages = _by_cuts(times, self.cuts)
        for cuts in self.later:
            ages = np.where(times >= cuts[0], _by_cuts(times, cuts), ages)
        return ages


def _by_cuts(times: Array, cuts: tuple[float, ...]) -> Array:
    first, last = cuts[0], cuts[-1]
    mirrored = last - np.abs((times - first) % (2 * (last - first)) - (last - first))
    times = np.where((first <= times) & (times <= last), times, mirrored)
    return np.interp(times, cuts, np.linspace(1, 0, len(cuts)))


def share_later(times: Array) -> Array:
    """Return the share of the times that are later than each, [N], with half of the equal ones. NaN stays NaN."""
    return 1 - (pd.Series(times).rank().to_numpy() - 0.5) / max(1, np.isfinite(times).sum())


def ages_by_position(rows: Rows) -> Array:
    """Return the share of its series' rows that follow each, [N]."""
    table = _table(rows)
    series = own_series(table.cells)
    places = pd.Series(series.place[table.rows]).groupby((series.place - series.position)[table.rows])
    return (1 - (places.rank() - 0.5) / places.transform("size")).to_numpy()


def whole_blocks(rows: Rows, ages: Array, chance: Array) -> Array:
    """Return the ages such that a block of overlapping windows shares one, which `chance` [N] picks among its own."""
    if rows.groups is None or _table(rows).cells.settings.group:
        return ages
    table = _table(rows)
    series = own_series(table.cells)
    blocks = pd.Series(ages).groupby([(series.place - series.position)[table.rows], rows.groups])
    low, high = blocks.transform("min").to_numpy(), blocks.transform("max").to_numpy()
    return low + chance * (high - low)


def _table(rows: Rows) -> Table:
    if not isinstance(rows.x, Table):
        raise Refusal(f"Only a table has times, and {rows.origin} is none.", "It holds no table, and so no times.")
    return rows.x

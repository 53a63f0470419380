"""Kaplan–Meier curves, their medians and the numbers at risk, from summed histograms of the signed times."""

from collections.abc import Callable
from typing import Any

import numpy as np

from feduq.cohort.quartiles import rounded, tenths
from feduq.cohort.small_cells import withheld
from feduq.data.rows import Array

_GRID = np.array([float(f"{digits}e{power}") for power in range(-7, 11) for digits in range(10, 100)])
_PASSES, _TOLERANCE, _MOST_TICKS = 6, 5e-4, 7


class LifeTables:
    """The events and the censored rows of each part, [parts, bins]. A bin holds its end, and not its start."""

    def __init__(self, count: Callable[[Array], Array], ends: Array) -> None:
        counts = count(np.concatenate([-ends[::-1], [0], np.nextafter(ends, np.inf)]))
        self.ends = np.append(ends, np.inf)
        self.events, self.censored = counts[:, len(ends) + 1 :], counts[:, len(ends) :: -1]
        self.at_risk = (self.events + self.censored)[:, ::-1].cumsum(1)[:, ::-1]  # at the start of each bin

    def curves(self, leaving: Array) -> Array:
        """Return the product-limit estimate at each bin's end. Within a bin, the `leaving` rows go first."""
        return np.cumprod(1 - leaving / self.at_risk.clip(min=1), 1)

    def medians(self, leaving: Array, min_rows: int) -> list[int | None]:
        """Return the bin in which each curve reaches a half, if enough rows have left and enough are at risk."""
        reached = self.curves(leaving) <= 0.5 + 1e-12
        enough = reached & (self.at_risk >= min_rows) & (leaving.cumsum(1) >= min_rows)
        return [int(at) if own[at] else None for at, own in zip(reached.argmax(1), enough, strict=True)]

    def unsettled(self, min_rows: int) -> set[int]:
        """Return the bins that hold a median, or in which the order of events and censoring moves a curve."""
        bins = set[int | None]()
        for leaving, others in ((self.events, self.censored), (self.censored, self.events)):
            doubts = (
                leaving * others / (self.at_risk * (self.at_risk - others)).clip(min=1) * (self.at_risk >= min_rows)
            )
            for doubt in doubts:
                order = np.argsort(doubt)
                bins.update(order[doubt[order].cumsum() > _TOLERANCE].tolist())
            bins.update(self.medians(leaving, min_rows))
        return {at for at in bins if at and at < len(self.ends) - 1}


def life_tables(count: Callable[[Array], Array], min_rows: int) -> tuple[LifeTables, Array]:
    """Return tables that are as fine as the curves need, and the round times of the numbers at risk.

    `count` gives the histograms [parts, E + 1] for edges [E]. The last part is all rows.
    """
    tables = LifeTables(count, _GRID)
    last = _GRID[max(0, int(np.sum(tables.at_risk[-1, 1:] >= min_rows)) - 1)]
    steps = (float(f"{digit}e{power}") for power in range(-7, 13) for digit in (1, 2, 5))
    step = next(step for step in steps if last / step < _MOST_TICKS)
    ticks = np.array([rounded(at * step) for at in range(int(last / step) + 1)])
    for _ in range(_PASSES - 1):
        finer = [edge for at in tables.unsettled(min_rows) for edge in tenths(*tables.ends[at - 1 : at + 1])]
        tables = LifeTables(count, np.unique([*tables.ends[:-1], *np.nextafter(ticks[1:], 0), *finer]))
    return tables, ticks


def survival_figures(tables: LifeTables, ticks: Array, min_rows: int, secret: Array) -> list[dict[str, Any]]:
    """Return each part's curve, medians and numbers at risk. The follow-up's median is by reverse Kaplan–Meier.

    A part whose number of events is `secret` has no curve and no later numbers at risk, since those can tell it.
    """
    at_risk = tables.at_risk[:, np.searchsorted(tables.ends, ticks)]  # [parts, ticks]
    hidden = _hidden_at_risk(at_risk, min_rows, secret)
    medians = {
        name: [None if at is None else rounded(tables.ends[at]) for at in tables.medians(leaving, min_rows)]
        for name, leaving in (("median_survival", tables.events), ("median_follow_up", tables.censored))
    }
    figures, on_grid = [], np.flatnonzero(np.isin(tables.ends, _GRID))
    for part, curve in enumerate(tables.curves(tables.events)):
        bins = on_grid[(tables.at_risk[part, on_grid + 1] >= min_rows) & ~secret[part]]
        points = _points(bins, tables.events[part].cumsum(), min_rows)
        figures.append(
            {name: own[part] for name, own in medians.items()}
            | {"times": tables.ends[points].tolist(), "survival": curve[points].round(4).tolist()}
            | {"at_risk": np.where(hidden[part], np.array(None), at_risk[part]).tolist()}
        )
    return figures


def _hidden_at_risk(at_risk: Array, min_rows: int, secret: Array) -> Array:
    """Return a mask of the numbers that are small, or a few less than the last shown one, and of their partners."""
    hidden, shown = np.zeros(at_risk.shape, bool), at_risk[:, 0]
    for tick, rows in enumerate(at_risk.T[1:], 1):
        hidden[:, tick] = secret
        for counts in (rows, shown - rows):
            hidden[-1, tick] |= 0 < counts[-1] < min_rows
            if len(counts) > 1:
                hidden[:-1, tick] |= withheld((counts * ~secret)[:-1, None], min_rows)[:, 0]
        if hidden[-1, tick]:  # the sites would add up to it
            hidden[:, tick] |= rows > 0
        shown = np.where(hidden[:, tick], shown, rows)
    return hidden


def _points(bins: Array, events: Array, min_rows: int) -> list[int]:
    """Choose bins that lie `min_rows` events apart, and the last, where the curve ends. `events` is cumulative."""
    points, before = [], 0
    for at in bins.tolist():
        since, to_come = events[at] - before, events[bins[-1]] - events[at]
        if (since >= min_rows and not 0 < to_come < min_rows) or (since == 0 and at == bins[-1]):
            points.append(at)
            before = events[at]
    return points

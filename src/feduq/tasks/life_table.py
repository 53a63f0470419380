"""Choosing the horizon and the intervals of a piecewise-constant hazard, from the summed counts of a life table."""

from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.tasks.task import Targets

_GRID = 2 ** (np.arange(-320, 640) / 16 + 1 / 32)  # on which no round time lies
_INTERVALS, _EVENTS_IN_AN_INTERVAL = 10, 15
_NEAR = 1.15  # a cut within this factor of the horizon gives way to it


@dataclass(frozen=True)
class LifeTable:
    """The events and the censored rows in narrow bins of time. A horizon that was asked for is an edge."""

    ends: Array  # of the bins
    events: Array
    censored: Array

    @staticmethod
    def of(targets: Targets) -> "LifeTable":
        """Ask the workers. A row that is censored at the horizon has passed it, and an event there has not."""
        ends = np.union1d(_GRID, [targets.settings.horizon or _GRID[0]])
        counts = targets.histogram(np.concatenate([-np.nextafter(ends[::-1], 0), [0], np.nextafter(ends, np.inf)]))
        return LifeTable(np.append(ends, ends[-1]), counts[len(ends) + 1 :], counts[len(ends) :: -1])

    @property
    def at_risk(self) -> Array:
        """The rows at the start of each bin."""
        return (self.events + self.censored)[::-1].cumsum()[::-1]

    def horizon(self, asked: float | None, min_rows: int) -> float:
        """Return the horizon, by default about the median time of an event. Refuse one that the rows cannot judge."""
        if (events := int(self.events.sum())) < min_rows:
            raise FeduqError(f"{events} rows have an event, too few to learn from. Is positive the event's value?")
        horizon = asked or _round(self._quantile(0.5))
        if self.at_risk[self.ends > horizon][:1].sum() < min_rows:
            raise FeduqError(
                f"horizon is {horizon:g}, which lies beyond the follow-up: fewer than {min_rows} rows were followed so "
                f"long without an event. Follow-up ends at about {self._last(min_rows):g}, in the target's unit."
            )
        if self.events[self.ends <= horizon].sum() < min_rows:
            raise FeduqError(
                f"horizon is {horizon:g}, by when fewer than {min_rows} rows have had an event. Half of the events "
                f"come by about {_round(self._quantile(0.5)):g}, in the target's unit."
            )
        return horizon

    def cuts(self, horizon: float, min_rows: int) -> Array:
        """Return the ends of intervals with about equally many events, from 0 on. The horizon is one."""
        least = max(_EVENTS_IN_AN_INTERVAL, min_rows)
        count, last = int(np.clip(self.events.sum() // least, 1, _INTERVALS)), self._last(least)
        cuts = np.array([min(last, _round(self._quantile(own / count))) for own in range(1, count)] + [last])
        return np.union1d(cuts[np.abs(np.log(cuts / horizon)) > np.log(_NEAR)], [0, horizon])

    def log_rates(self, cuts: Array) -> Array:
        """Return the logarithm of each interval's events over the time that rows spent in it."""
        times = self.ends / 2 ** (1 / 32)
        spent = (self.events + self.censored) @ (times[:, None].clip(cuts[:-1], cuts[1:]) - cuts[:-1])
        events = np.diff(np.append(0, self.events.cumsum())[np.searchsorted(times, cuts, "right")])
        return np.asarray(np.log(events.clip(min=0.5) / spent.clip(min=1e-12)))

    def followed(self, times: Array) -> Array:
        """Return the Kaplan–Meier chance of not being censored before each of the times."""
        kept = np.cumprod(1 - self.censored / (self.at_risk - self.events / 2).clip(min=1))
        return np.asarray(np.append(1, kept)[np.searchsorted(self.ends, times, "right")])

    def _quantile(self, share: float) -> float:
        return float(self.ends[np.searchsorted(self.events.cumsum(), share * self.events.sum())])

    def _last(self, rows: int) -> float:
        """Return about the time that so many rows reach."""
        return _round(self.ends[max(0, int(np.sum(self.at_risk >= rows)) - 1)] / 2 ** (1 / 32))


def _round(time: float) -> float:
    return float(f"{time:.2g}")

"""How far apart in time the rows of training's logs lay, and whether those of another log do too."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from feduq.data.rows import Array
from feduq.data.tables.column_names import key
from feduq.data.tables.number_and_date_parsing import DAY
from feduq.data.tables.recordings import Series
from feduq.data.tables.stamps import PARTS, holds_serial_days, part_named, zone_counts
from feduq.encoders.feature import Feature
from feduq.errors import Refusal

_FEWEST_STEPS, _FEWEST_TIMES = 20, 3  # from which a whole log is judged, and the rows at each of its times
_UNITS = {"days": 2.0, "hours": 2 / 24, "minutes": 2 / 1440}  # each serves from two of it on


@dataclass(frozen=True)
class Pace:
    """The steps between distinct times, in days for dates and otherwise in the column's own unit."""

    column: str
    dates: bool
    step: float = 0.0  # the usual one
    steps: tuple[float, float] = (0.0, 0.0)  # the range in which a log's median step may lie
    rates: tuple[float, float] = (0.0, 0.0)  # the same for a window's mean step
    pause: float = 0.0  # a longer step begins a new recording; with 0, each log goes by its own steps
    sharing: tuple[float, float] = (0.0, 0.0)  # the range in which a log's median number of rows at a time may lie
    shared: tuple[float, float] = (0.0, 0.0)  # the same for any one time
    zoned: bool | None = None  # whether the dates had a time zone, if all were alike
    split: bool = False  # other columns completed the time, as an hour does a date

    def applies_to(self, series: Series) -> bool:
        """Whether a log's time is in the same unit, as dates are under any name."""
        if not series.time or (series.dates and not self.dates):
            return False
        if series.dates:
            return True
        same = key(series.time.name) == key(self.column) and series.time.mostly("number")
        return same and (not self.dates or series.time.remembered(holds_serial_days))

    def check(self, steps: Array, origin: str) -> None:
        """Refuse a log that has another rate throughout."""
        if len(steps := steps[steps > 0]) >= _FEWEST_STEPS and not (
            self.steps[0] <= (usual := float(np.median(steps))) <= self.steps[1]
        ):
            advice = "A window would span another time, so resample the log, or train a model at its rate."
            raise Refusal(f"{origin}: {self.describe(usual)}. {advice}", f"Its log has another rate. {advice}")

    def check_zone(self, series: Series, origin: str) -> None:
        """Refuse dates with a time zone if those of training had none, and the other way round."""
        if series.time and self.zoned is not None and series.time.remembered(zone_counts)[not self.zoned]:
            problem = (
                f'"{series.time.name}" has no time zone, but in training it had one. Add it, as in 13:00:00+01:00.'
                if self.zoned
                else f'"{series.time.name}" has a time zone, but in training it had none, so its hours may be others. '
                "Write the times on training's clock, without the zone."
            )
            raise Refusal(f"{origin}: {problem}", f"Its column {problem}")

    def check_sharing(self, rows: Array, origin: str) -> None:
        """Refuse a log that throughout has another number of rows at each time. See `Series.finished`."""
        if self.sharing[1] and len(rows := rows[rows > 0]) >= _FEWEST_TIMES:
            if (usual := float(np.median(rows))) > self.sharing[1]:
                advice = "Remove repeated rows, and give each machine a file or a group of its own."
            elif usual < self.sharing[0]:
                advice = "A window would span another time, so add the missing rows, or train a model at its rate."
            else:
                return
            raise Refusal(f"{origin}: {self.describe_sharing(usual)}. {advice}", f"Its log has another rate. {advice}")

    def odd_sharing(self, series: Series) -> Array:
        """Return for each row a number of rows at one time that training never had, or 0. Later rows do not count."""
        if not self.shared[1]:
            return np.zeros(len(series.shared), np.int64)
        few = np.where(series.finished < self.shared[0], series.finished, 0)
        return np.where(series.shared > self.shared[1], series.shared, few)

    def describe_sharing(self, rows: float) -> str:
        """Say how a number of rows at one time differs from the usual one."""
        usually = self.rows_at_a_time
        return f"{rows:,.0f} row{'s have' if round(rows) > 1 else ' has'} the same {self.title} (usually {usually})"

    @property
    def title(self) -> str:
        """What messages call the time."""
        return "time" if self.split else self.column

    @property
    def rows_at_a_time(self) -> int:
        """About how many rows usually share a time."""
        return max(1, round(math.sqrt(self.sharing[0] * self.sharing[1])))

    def example_columns(self, rows: int, features: Sequence[Feature]) -> dict[str, list[Any]]:
        """Make up the times of that many rows, in the form in which the `features` read them."""
        own = next((own for own in features if key(own.name) == key(self.column)), Feature(self.column, "date"))
        times = self.step * np.floor(np.arange(rows) / self.rows_at_a_time)
        if not self.dates or own.kind == "date":
            times += max(0.0, own.possible[0][0]) if own.possible else 0.0
            dates = pd.to_datetime(times, unit="D", utc=bool(self.zoned)) if self.dates else None
            return {self.column: (times if dates is None else dates).tolist()}
        parts = {part: own for own in features if (part := part_named(own.name))}
        year = round(parts["year"].mean) if "year" in parts else 2000
        stamps = pd.Timestamp(year, 1, 1) + pd.to_timedelta((times * DAY).round(), "s")
        if part_named(own.name):
            return {parts[part].name if part in parts else part: getattr(stamps, part).tolist() for part in PARTS}
        return {self.column: stamps.strftime("%H:%M:%S" if own.clock else "%Y%m%d%H%M%S").tolist()}

    def describe(self, step: float) -> str:
        """Say how a step differs from the usual one."""
        return f"{self.title} moves on by {self.shown(step)} at a step (usually {self.shown(self.step)})"

    def shown(self, step: float) -> str:
        """Return a step with its unit."""
        if not self.dates:
            return f"{float(f'{step:.3g}'):,.15g}"
        unit, two = next(((unit, two) for unit, two in _UNITS.items() if step >= 0.99 * two), ("s", 2 / 86400))
        return f"{2 * step / two:.3g} {unit}"

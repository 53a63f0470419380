"""The encoder for a log, of which each row stands for the window that it ends."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.data.tables.recordings import Series, Windows, series_of
from feduq.data.tables.stamps import names_a_time, part_named
from feduq.data.tables.table import Table
from feduq.data.tables.windows import last_known
from feduq.encoders.feature import Feature, cell_values, novel_cells
from feduq.encoders.pace import Pace
from feduq.encoders.slow_factors import MOST_FACTORS, Channels
from feduq.encoders.table import TableEncoder
from feduq.errors import Refusal, listing, warn

_ROWS_AT_A_TIME = 2**17
_MOST_NAMED = 3


@dataclass(frozen=True)
class WindowEncoder(TableEncoder):
    """Gives a network N×C×T: each of a table's inputs as a channel, over the T rows of the window.

    If it is `summarised`, its module gets the `Channels` of those.
    """

    kind: Literal["window"]  # type: ignore[assignment]
    _: KW_ONLY
    series: tuple[str, ...]  # the columns at whose changes a window ends; new rows need the first
    horizon: int = 0
    pace: Pace | None = None
    # By column, the most gaps in a familiar window, and the most values that equal the one before.
    usual: dict[str, tuple[int, int]] = field(default_factory=dict, hash=False)
    summarised: bool = False
    factors: tuple[tuple[float, ...], ...] = ()  # each has a weight for each of the `sensors`, and an offset
    lively: bool = field(default=False, repr=False)  # in most windows, some sensor changed in nearly every row

    def __post_init__(self) -> None:
        """Raise ValueError for factors that no job makes, so that a site rejects a request with them."""
        if len(self.factors) > MOST_FACTORS or any(len(own) != len(self.sensors) + 1 for own in self.factors):
            raise ValueError("the factors do not fit the columns")

    @classmethod
    def of(cls, x: Any) -> None:
        return None

    @classmethod
    def over(cls, table: TableEncoder, window: int, series: tuple[str, ...], horizon: int) -> Self:
        """Return the encoder for windows of that many of the table's rows. Summaries take the place of its bins."""

        def plain(own: Feature) -> Feature:
            return replace(own, edges=(), height=0.0, parts=tuple(map(plain, own.parts)))

        more: dict[str, Any] = {"series": series, "horizon": horizon, "summarised": table.binned}
        return cls("window", (table.shape[0], window), "float32", features=tuple(map(plain, table.features)), **more)

    def without_bins(self) -> Self:
        return replace(self, summarised=False, factors=())

    def with_series(self, series: tuple[str, ...]) -> Self:
        return replace(self, series=series)

    def __str__(self) -> str:
        return f"windows of {self.window:,} rows of a table"

    @property
    def window(self) -> int:
        return self.shape[1]

    @cached_property
    def sensors(self) -> list[Feature]:
        """The columns of numbers, without the parts of a time."""
        return [own for own in self.features if own.kind == "number"]

    @cached_property
    def readings(self) -> list[Feature]:
        """The `sensors` that are no clock or counter, which would go on in a log whose readings have stopped."""
        sensors = [own for own in self.sensors if not self.pace or key(own.name) != key(self.pace.column)]
        return [own for own in sensors if not (own.clock or names_a_time(own.name) or part_named(own.name))]

    def describe(self, quoted: Callable[[str], str]) -> list[str]:
        """Say in sentences how far ahead the model looks, and which time it expects."""
        pace, sentences = self.pace, []
        single = pace is not None and pace.rows_at_a_time == 1
        if self.horizon:
            span = f" ({pace.shown(self.horizon * pace.step)})" if pace and pace.dates and single else ""
            rows = f"{self.horizon:,} row{'s' * (self.horizon > 1)}{span}"
            sentences.append(f"It is a forecast: each answer is for the target {rows} ahead of its row.")
        if not pace:
            return [*sentences, "It knows no time and no rate. Rows must be spaced as in training, the oldest first."]
        time = quoted(pace.column) + " and the time's other columns" * pace.split
        each = "" if single else f", with about {pace.rows_at_a_time:,} rows at each"
        return [
            *sentences,
            f"Rows are put in order by {time}. The usual step is {pace.shown(pace.step)}{each}.",
            f"A step of more than {pace.shown(pace.pause)} is a pause, after which a window must fill again.",
        ]

    def series_of(self, x: Table) -> Series:
        """Return the table's series. Its pauses are those of training, if its time is of the same kind."""
        time, pause = (self.pace.column, self.pace.pause) if self.pace else (None, 0.0)
        time = x.cells.settings.time or time  # by which the windows' last rows and their labels were chosen
        series = series_of(x.cells, self.series, time, self.window, pause)
        return series if self._paced(series) else series_of(x.cells, self.series, time, self.window)

    def windows(self, x: Table) -> tuple[Table, Windows]:
        """Return the rows that the windows cover, and the windows."""
        windows = self.series_of(x).windows(x.rows, self.window)
        return replace(x, rows=windows.rows), windows

    def _paced(self, series: Series) -> Pace | None:
        return self.pace if self.pace and self.pace.applies_to(series) else None

    def check_values(self, x: Table) -> None:
        if self.series and key(name := self.series[0]) not in x.cells.columns:
            problem = (
                f'has no column "{name}", which told the recordings apart in training. Add it, with one value for '
                "each recording."
            )
            raise Refusal(f"{x.cells.origin} {problem}", f"It {problem}")
        super().check_values(x)
        series = self.series_of(x)
        if pace := self._paced(series):
            pace.check(series.steps[x.rows], x.cells.origin)
            pace.check_sharing(series.finished[x.rows], x.cells.origin)
            if any(own.kind == "date" for own in self.features):
                pace.check_zone(series, x.cells.origin)
        elif self.pace and self.pace.dates and series.time and key(series.time.name) == key(self.pace.column):
            others = ", with the columns that completed it in training" * self.pace.split
            problem = f'"{series.time.name}" does not give the time as it did in training. Write it as it was{others}.'
            raise Refusal(f"{x.cells.origin}: {problem}", f"Its column {problem}")
        elif self.pace:
            warn(f'{x.cells.origin} has no "{self.pace.column}" like training\'s, so its rate cannot be checked.')

    def store(self, x: Table) -> Tensor:
        covered, windows = self.windows(x)
        return super().store(covered)[torch.from_numpy(windows.places(self.window))]

    def views(self, parts: Sequence[Table], device: torch.device) -> Callable[[Tensor], Tensor]:
        found, store = [*map(self.windows, parts)], super().store
        starts = np.cumsum([0, *(len(covered) for covered, _ in found)])
        stored = torch.empty(starts[-1], store(parts[0][:1]).shape[1], device=device)
        for (covered, _), start in zip(found, starts.tolist(), strict=False):
            for at in range(0, len(covered), _ROWS_AT_A_TIME):
                own = store(covered[at : at + _ROWS_AT_A_TIME])
                stored[start + at : start + at + len(own)] = own
        last = np.concatenate([own.last + start for (_, own), start in zip(found, starts, strict=False)])
        first = last + 1 - np.concatenate([own.length for _, own in found])
        ends = torch.from_numpy(np.stack([first, last])[:, :, None]).to(device)
        back = torch.arange(self.window, device=device).flip(0)

        def take(index: Tensor) -> Tensor:
            places = (ends[1, index] - back).maximum(ends[0, index])
            return stored.index_select(0, places.flatten()).unflatten(0, places.shape)

        return take

    def feed(self, stored: Tensor) -> Tensor:
        return super().feed(stored.flatten(0, 1)).unflatten(0, stored.shape[:2]).mT.contiguous()

    def expand(self, x: Tensor) -> Tensor:
        return self._channels(x) if self.summarised else x

    def winsorised(self, x: Tensor) -> Tensor:
        return x

    def example_columns(self, rows: int, rng: np.random.Generator) -> dict[str, Sequence[Any]]:
        columns: dict[str, Sequence[Any]] = {name: [1.0] * rows for name in self.series}
        if self.pace:
            columns |= self.pace.example_columns(rows, self.features)
        return columns

    def limits(self, feature: Feature) -> tuple[int, int]:
        """Return the most gaps and repeats of a column in a familiar window. Unless learnt, it needs just a value."""
        return self.usual.get(feature.name, (self.window - 1, self.window))

    def gaps_and_repeats(self, feature: Feature, covered: Table, windows: Windows) -> Array:
        """Count a column's empty cells in each window, and its numbers that equal the one before: [2, N]."""
        if feature.kind == "category":
            gaps = windows.count(feature.column_in(covered).blank[covered.rows])
            return np.stack([gaps, 0 * gaps])
        values = cell_values(feature, covered)
        repeats = (np.diff(values, prepend=np.nan) == 0) & (feature.kind == "number")
        return np.stack([windows.count(np.isnan(values)), windows.count(repeats, skip=1)])

    def novel(self, x: Table) -> Array:
        """Any row of a window makes it novel. A sensor that is stuck counts as a number unlike any in training."""
        found, (covered, windows) = np.zeros((3, len(x)), bool), self.windows(x)
        cells = np.zeros((len(covered), 3), bool)
        for feature in self.features:
            found[::2] |= self.gaps_and_repeats(feature, covered, windows) > np.array(self.limits(feature))[:, None]
            cells |= novel_cells(feature, covered)
        found[1:] |= np.array([windows.count(cells[:, kind]) > 0 for kind in (1, 2)])
        return found.T

    def unreadable(self, x: Table) -> Array:
        """A window is so if it lacks rows, has another rate, more gaps than those of training, or no live sensor."""
        covered, windows = self.windows(x)
        found = (windows.length < self.window) | ~np.isnan(self._odd_rates(x, windows))
        found |= (self._odd_sharing(x, windows) > 0) | self._lifeless(covered, windows)
        for feature in self.features:
            if feature.column_in(x).void[covered.rows].any():
                found |= self.gaps_and_repeats(feature, covered, windows)[0] > self.limits(feature)[0]
        return np.asarray(found)

    def why_unreadable(self, x: Table) -> list[str]:
        series, (covered, windows) = self.series_of(x), self.windows(x)
        since = f"since a pause in {series.time.name}" if series.time else ""
        names = listing((own.name for own in self.readings), _MOST_NAMED)

        def why(rows: int, paused: bool, sharing: int, rate: float, lifeless: bool) -> str:
            if rows < self.window:
                return f"only {rows:,} of a window's {self.window:,} rows {since if paused else 'so far'}"
            if self.pace and (sharing or not math.isnan(rate)):
                return self.pace.describe_sharing(sharing) if sharing else self.pace.describe(rate)
            return f"every sensor is empty or stuck: {names}" if lifeless else ""

        found = windows.length, (series.rank < series.position)[x.rows], self._odd_sharing(x, windows)
        more = self._odd_rates(x, windows), self._lifeless(covered, windows)
        return [why(*own) for own in zip(*(own.tolist() for own in (*found, *more)), strict=True)]

    def _lifeless(self, covered: Table, windows: Windows) -> Array:
        """Mark the windows in which all `readings` are empty or, if the log is `lively`, never change.

        A machine whose readings are all 0 is at rest.
        """
        dead, at_rest = np.full((2, len(windows.last)), bool(self.readings))
        for feature in self.readings:
            if not dead.any():
                break
            gaps, repeats = self.gaps_and_repeats(feature, covered, windows)
            dead &= gaps + repeats >= self.window - 1 if self.lively else gaps == self.window
            at_rest &= cell_values(feature, covered)[windows.last] == 0
        return np.asarray(dead & ~at_rest)

    def _odd_sharing(self, x: Table, windows: Windows) -> Array:
        """Return each window's latest number of rows at one time that training never had, or 0."""
        if not (pace := self._paced(series := self.series_of(x))):
            return np.zeros(len(x), np.int64)
        odd = x.cells.remembered(_odd_sharing, pace, series)[windows.rows]
        latest = np.maximum.accumulate(np.where(odd > 0, np.arange(len(odd)), 0))[windows.last]
        return np.where(windows.count(odd > 0, skip=1) > 0, odd[latest], 0)

    def rates(self, x: Table, windows: Windows) -> Array:
        """Return the mean step between each window's distinct times, [N], or NaN where it has just one."""
        series = self.series_of(x)
        times, steps = series.times[windows.rows], windows.count(series.steps[windows.rows] > 0, skip=1)
        return np.asarray(
            (times[windows.last] - times[windows.last + 1 - windows.length]) / np.where(steps, steps, np.nan)
        )

    def _odd_rates(self, x: Table, windows: Windows) -> Array:
        """Return those of the `rates` that training never had, with NaN for the others."""
        if not (pace := self._paced(self.series_of(x))):
            return np.full(len(x), np.nan)
        rates = self.rates(x, windows)
        return np.where((rates < pace.rates[0]) | (rates > pace.rates[1]), rates, np.nan)

    def complete(self, x: Table) -> Array:
        return self.series_of(x).rank[x.rows] + 1 >= self.window

    def series_numbers(self, x: Table) -> Array:
        return self.series_of(x).origin[x.rows]

    def last_known(self, x: Table) -> Array:
        numeric = key(x.cells.settings.target or "") in (key(own.name) for own in self.sensors)
        return np.asarray(x.cells.remembered(last_known, self.series_of(x), numeric)[x.rows])

    def attack_step(self) -> Tensor:
        return super().attack_step()[:, None]

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"window": self.window} | ({"horizon": self.horizon} if self.horizon else {})

    @property
    def suited_model(self) -> str:
        return "cnn1d"

    @property
    def expands(self) -> bool:
        return self.summarised

    @property
    def module_shape(self) -> tuple[int, ...]:
        return self.shape[0] + len(self.factors), self.window

    @property
    def summarised_channels(self) -> int | None:
        return len(self.sensors) + len(self.factors) if self.summarised else None

    @property
    def distance_inputs(self) -> int:
        return 0

    @cached_property
    def _channels(self) -> Channels:
        places = [self.inputs_of[own] for own in self.sensors]
        numbers = [
            (place.start, place.stop - 1 if own.missing else None, own.limit)
            for own, place in zip(self.sensors, places, strict=True)
        ]
        return Channels(self.shape[0], numbers, self.factors)


def _odd_sharing(cells: Cells, pace: Pace, series: Series) -> Array:
    return pace.odd_sharing(series)

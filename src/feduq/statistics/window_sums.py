"""Sums over a log's windows, from which their usual gaps, repeats and rate follow, and the slow factors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array, Index
from feduq.data.tables.recordings import Windows
from feduq.data.tables.stamps import zone_counts
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature, cell_values
from feduq.encoders.slow_factors import FARTHEST
from feduq.encoders.window import WindowEncoder
from feduq.errors import Refusal
from feduq.federation.queries import Statistic, WorkerData

STEP_EDGES = 2 ** (np.arange(-320, 512) / 8 + 1 / 16)  # of the steps in time; a round one lies on no edge
_MOST_COUNTS, _MOST_SENSORS, _MOST_PAIRS = 32, 256, 50_000
_MOST_GAPS = 0.1  # of a column that enters the factors


def count_edges(window: int) -> Index:
    """Return the greatest count in each bin. The whole window has a bin of its own."""
    return np.append(np.linspace(0, window - 1, min(window, _MOST_COUNTS)).round().astype(np.int64), window)


def factor_columns(encoder: WindowEncoder) -> list[Feature]:
    """Return the numbers that enter the factors: those that many rows move, and that few lack."""
    return [own for own in encoder.sensors if own.usual and sum(own.shares) <= _MOST_GAPS][:_MOST_SENSORS]


@dataclass(frozen=True)
class LogSums:
    """What `WindowSums` adds up."""

    counts: Tensor  # [columns, 2, bins]: the windows by their gaps, and by their repeats
    steps: Tensor  # [3, bins]: the steps between times, the windows by their mean step, and the times by their rows
    step_totals: Tensor  # [bins]: the sum of the steps in each, in units of its upper edge
    kinds: Tensor  # [5]: the windows whose times are numbers, are dates, lack a zone, have one, and span columns
    products: Tensor  # [2, numbers + 1, numbers + 1]: of the standardised rows with a 1 appended, and of their steps


@dataclass(frozen=True)
class WindowSums(Statistic[LogSums]):
    """Sums over all windows. The steps need an encoder with a pace, and the products a summarised one."""

    encoder: WindowEncoder

    @property
    def reads_columns(self) -> Sequence[str]:
        return [*self.encoder.columns, *([self.encoder.pace.column] if self.encoder.pace else [])]

    @property
    def _numbers(self) -> list[Feature]:
        return factor_columns(self.encoder) if self.encoder.summarised else []

    def zero(self, network: None) -> LogSums:
        side, bins = len(self._numbers) + 1, len(STEP_EDGES)
        counts = torch.zeros(len(self.encoder.features), 2, len(count_edges(self.encoder.window)), dtype=torch.int64)
        steps = torch.zeros(3, bins, dtype=torch.int64)
        kinds = torch.zeros(5, dtype=torch.int64)
        return LogSums(counts, steps, steps[0].double(), kinds, torch.zeros(2, side, side, dtype=torch.float64))

    def compute(self, worker: WorkerData) -> LogSums:
        encoder, sums = self.encoder, self.zero(None)
        if not isinstance(x := worker.rows.x, Table) or x.cells.settings.window != encoder.window:
            raise Refusal(f"It does not hold {encoder}.")
        (covered, windows), edges = encoder.windows(x), count_edges(encoder.window)
        for counts, feature in zip(sums.counts, encoder.features, strict=True):
            found = np.searchsorted(edges, encoder.gaps_and_repeats(feature, covered, windows))
            counts += torch.from_numpy(np.array([np.bincount(own, minlength=len(edges)) for own in found]))
        if encoder.pace:
            series = encoder.series_of(x)
            steps = np.where(series.rank > 0, series.steps, 0)[covered.rows]
            sums.steps[1] = _by_step(encoder.rates(x, windows))[0]
            sums.steps[2] = _by_step(series.finished[covered.rows])[0]
            zones = series.time.remembered(zone_counts) if series.time else (0, 0)
            kinds = not series.dates, series.dates, *map(bool, zones), len(series.time_columns) > 1
            sums.kinds[:] = len(x) * torch.tensor(kinds)
            sums.steps[0], sums.step_totals[:] = _by_step(steps)
            sums.step_totals[sums.steps[0] < worker.min_rows] = 0  # it would tell a single step exactly
        return replace(sums, products=self._products(covered, windows, worker.min_rows))

    def _products(self, covered: Table, windows: Windows, min_rows: int) -> Tensor:
        """Sum over the last two rows of some windows. Other sums take all rows, and so differ from it by many.

        A pair that some combination of the columns singles out has a high leverage, and is left out.
        """
        last = windows.last[windows.length > 1]
        last = last[:: max(2, len(last) // _MOST_PAIRS)]
        now, before = (self._values(covered[last - back]) for back in (0, 1))
        whole = ~np.isnan(now + before).any(1)
        now, before = now[whole], before[whole]
        while min_rows > 1 and (alone := _leverages(np.hstack([now, before])) > 1 / (min_rows - 0.5)).any():
            now, before = now[~alone], before[~alone]
        return torch.from_numpy(np.stack([(now.T @ now + before.T @ before) / 2, (now - before).T @ (now - before)]))

    def _values(self, x: Table) -> Array:
        limits = [min(own.limit, FARTHEST) for own in self._numbers]
        columns = [(cell_values(own, x) - own.mean) / own.std for own in self._numbers]
        return np.column_stack([*map(np.clip, columns, np.negative(limits), limits), np.ones(len(x))])


def _leverages(values: Array) -> Array:
    return np.asarray((values @ np.linalg.pinv(values.T @ values, 1e-12, hermitian=True) * values).sum(1))


def _by_step(steps: Array) -> tuple[Tensor, Tensor]:
    """Return the number of the positive steps in each bin, and their sum in units of its upper edge."""
    steps = steps[steps > 0].astype(float).clip(max=STEP_EDGES[-1])
    bins = np.searchsorted(STEP_EDGES, steps)
    counts, totals = (np.bincount(bins, own, len(STEP_EDGES)) for own in (None, steps / STEP_EDGES[bins]))
    return torch.from_numpy(counts), torch.from_numpy(totals)

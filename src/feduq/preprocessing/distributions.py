"""The distribution of a column over all workers, from summed histograms that are refined where the rows are dense.

A cell of the histogram is split only while it holds many rows. So a rare value stays in a wide cell, and what is
derived here is a point of the grid, and not one row's value.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array

_REFINEMENTS = 2
_MOST_SPLITS, _FEWEST_SPLITS, _SPLITS_IN_ALL = 256, 32, 2**18  # new edges in one pass, for a column and for all
_TAIL_SPLITS = 8
_POWERS = 2.0 ** np.arange(-30, 65)
_STEPS = np.concatenate([np.arange(48), 48 * 2.0 ** np.arange(10)])  # from the mean, in about a twelfth of the spread
_NINES = np.outer([-1, 1], 10.0 ** np.arange(2, 8) - 1).ravel()  # the usual codes for a gap
_TAIL = 0.005  # of the rows on either side, which lie beyond the outer edges
TAIL_ROWS = 10  # times `min_rows`: the outermost rows, on which the length of a tail is measured
_WILD_GAP = 8  # times as far from the median as any nearer value
_MOST_WILD, _FEW_WILD = 0.01, 3  # a share of the rows, or a number of them
_LIGHT_TAILS = 4.5  # the reach of nearly all values over that of half of them; a normal distribution has 3.8


@dataclass(frozen=True)
class Distribution:
    """The cells of one column's histogram that hold any row, in rising order: their ends and their counts."""

    lows: Array
    highs: Array
    counts: Array
    has_codes: bool = False  # one far value may stand for a gap, and is then wild however common it is

    def __getitem__(self, cells: Array) -> "Distribution":
        return replace(self, lows=self.lows[cells], highs=self.highs[cells], counts=self.counts[cells])

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def values(self) -> Array:
        """The middle of each cell, which stands for its rows."""
        return (self.lows + self.highs) / 2

    def quantile(self, share: float) -> float:
        """Return the value below which that share of the rows lies."""
        return float(self.values[np.searchsorted(self.counts.cumsum(), share * self.rows)])

    def outer_cells(self, min_rows: int) -> tuple[int, int]:
        """Return the first and the last cell that leave out both tails, each of which has at least `min_rows` rows."""
        tail = min(max(min_rows, _TAIL * self.rows), self.rows / 2)
        first, last = (int(np.searchsorted(counts.cumsum(), tail)) for counts in (self.counts, self.counts[::-1]))
        return first, len(self.counts) - 1 - last

    def moments(self) -> tuple[float, float]:
        """Return the mean and the standard deviation."""
        mean = float(np.average(self.values, weights=self.counts))
        return mean, float(np.sqrt(np.average((self.values - mean) ** 2, weights=self.counts)))

    @cached_property
    def plausible(self) -> tuple[float, float] | None:
        """The range outside which values are wild, or None if none is.

        Wild values are few, and a wide gap parts them from all others. A long tail has no such gap.
        """
        median = self.quantile(0.5)
        nearest = np.maximum(0, np.maximum(self.lows - median, median - self.highs))
        order = np.argsort(nearest, kind="stable")
        nearest, counts = nearest[order], self.counts[order]
        # With the cells in order of their distance from the median, these hold for a cut after each.
        reach = np.maximum.accumulate(np.maximum(self.highs - median, median - self.lows)[order])[:-1]
        within, commonest = counts.cumsum()[:-1], np.maximum.accumulate(counts)[:-1]
        beyond = self.rows - within
        code = np.maximum.accumulate(counts[::-1])[::-1][1:] * self.has_codes
        few = beyond - code <= max(_FEW_WILD, _MOST_WILD * self.rows)
        # Where most rows have one value, such as 0, the others must show a spread before one can be far from it.
        varied = within - commonest >= np.where(
            beyond > _FEW_WILD, np.maximum(10 * (beyond - code), beyond), 10 * beyond
        )
        cuts = few & varied & (nearest[1:] >= _WILD_GAP * reach)
        if not cuts.any() and len(reach):
            # Errors of several sizes leave no such gap, but stand out where the tails are otherwise light.
            light = reach <= _LIGHT_TAILS * reach[min(len(reach) - 1, int(np.searchsorted(within, self.rows / 2)))]
            cuts = varied & light & (beyond <= _FEW_WILD) & (nearest[-1] >= 2 * _WILD_GAP * reach)
        if not cuts.any():
            return None
        half = float(_WILD_GAP / 2 * reach[cuts.argmax()])
        return median - half, median + half

    @property
    def without_wild(self) -> "Distribution":
        """The distribution of the values that are not wild."""
        low, high = self.plausible or (-np.inf, np.inf)
        return self[(low < self.highs) & (self.lows < high)]


def pooled_distributions(
    count: Callable[[Tensor], Tensor], mean: Array, std: Array, min_rows: int, tails: bool = False
) -> list[Distribution]:
    """Return each column's distribution. `count` gives the summed histograms for edges [columns, E].

    The first grid has the powers of two, which a wild value cannot distort, and even steps around the mean, which
    resolve a narrow column such as a time stamp. With `tails`, the outermost rows are resolved as finely as
    `min_rows` allows, and a far code such as 999 has a cell of its own.
    """
    steps = 2.0 ** np.floor(np.log2(np.clip(np.nan_to_num(std) / 8, 1e-300, 1e150)))
    centres = np.round(np.nan_to_num(mean / steps)) * steps
    grids = [
        np.concatenate([[0], -_POWERS, _POWERS, centre - step * _STEPS, centre + step * _STEPS])
        for centre, step in zip(centres, steps, strict=True)
    ]
    for at in range(len(grids) * tails):
        codes = _NINES[np.abs(_NINES - mean[at]) > 3 * std[at]]
        grids[at] = np.concatenate([grids[at], codes, codes + 1 / 16])
    found, splits = _counted(count, grids), max(_FEWEST_SPLITS, min(_MOST_SPLITS, _SPLITS_IN_ALL // len(grids)))
    for _ in range(_REFINEMENTS):
        found = _counted(count, [_refined(own, splits, min_rows, tails) for own in found])
    return found


def _counted(count: Callable[[Tensor], Tensor], grids: list[Array]) -> list[Distribution]:
    """Count the rows on each column's grid. Shorter grids are padded with their last edge."""
    grids = [np.unique(grid) for grid in grids]
    width = max(map(len, grids))
    edges = np.stack([np.concatenate([grid, np.full(width - len(grid), grid[-1])]) for grid in grids])
    counts = count(torch.from_numpy(edges)).numpy()
    ends = np.column_stack([edges[:, 0] - np.abs(edges[:, 0]), edges, edges[:, -1] + np.abs(edges[:, -1])])
    return [Distribution(own[:-1], own[1:], rows)[rows > 0] for own, rows in zip(ends, counts, strict=True)]


def _refined(distribution: Distribution, splits: int, min_rows: int, tails: bool) -> Array:
    """Return the edges of the cells that hold rows, and about `splits` more within those that hold many."""
    counts, lows, highs = distribution.counts, distribution.lows, distribution.highs
    dense = counts > max(2 * min_rows, distribution.rows / (2 * splits))
    # Many rows may all have one value, so no cell takes most of the edges while others need some.
    weights = np.sqrt(counts[dense])
    parts = 2 ** np.log2(np.clip(splits * weights / weights.sum(), 2, None)).round().astype(int)
    beyond = np.minimum(counts.cumsum(), counts[::-1].cumsum()[::-1]) - counts
    outer = tails & ~dense & (counts > 2 * min_rows) & (beyond < TAIL_ROWS * min_rows)
    each = _TAIL_SPLITS * outer
    each[dense] = parts
    cells = np.repeat(np.arange(len(each)), each)
    places = np.arange(len(cells)) - (each.cumsum() - each)[cells]
    return np.concatenate([[0], lows, highs, places * ((highs - lows)[cells] / each[cells]) + lows[cells]])

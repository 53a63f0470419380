"""Quartiles as pandas gives them on the pooled rows, from summed histograms.

Each pass splits only the cells that hold a quartile's two neighbouring values, until its shown digits are certain.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from feduq.data.rows import Array

SHARES = {"q1": 0.25, "median": 0.5, "q3": 0.75}
CODES = np.arange(10.0)  # a column that has only a few of these is described by their shares
_PASSES, _DIGITS, _MOST_DECIMALS, _FARTHEST = 15, 4, 10, 1e300
_ROUND = np.array([float(f"{digit}e{power}") for power in range(-12, 31) for digit in range(1, 10)])


def rounded(value: float) -> float:
    """Round to four significant digits, but keep all digits before the point."""
    return round(float(value), int(np.clip(_DIGITS - 1 - math.floor(math.log10(abs(value) or 1)), 0, _MOST_DECIMALS)))


def tenths(low: float, high: float) -> list[float]:
    """Return the edges that split a cell into ten, as the numbers that a file's decimals are read as."""
    return [low, *(float(f"{edge:.15g}") for edge in np.linspace(low, high, 11)[1:-1]), high]


def _above(value: Array | float) -> Array:
    """Return the edge that leaves this value a cell of its own."""
    return np.asarray(value + np.maximum(np.abs(np.spacing(value)), 1 / _FARTHEST))


FIRST_EDGES = np.unique(np.concatenate([-_ROUND, _ROUND, CODES, _above(CODES)]))


def only_codes(counts: Array, most: int) -> bool:
    """Whether a histogram on `FIRST_EDGES` holds nothing but at most that many of the `CODES`."""
    coded = counts[np.searchsorted(FIRST_EDGES, CODES, "right")]
    return bool(coded.sum() == counts.sum() and 0 < np.count_nonzero(coded) <= most)


def quartiles(
    count: Callable[[Array], Array], shown: Sequence[Callable[[float], float]], min_rows: int
) -> list[list[dict[str, float | None]]]:
    """Return the `SHARES` of each column and part of the rows, in the form in which that column is `shown`.

    `count` gives the histograms [columns, parts, E + 1] for edges [columns, E]. A quartile is None unless `min_rows`
    rows lie at or beyond it on either side.
    """
    grids = [FIRST_EDGES] * len(shown)
    for _ in range(_PASSES):
        width = max(map(len, grids))
        edges = np.stack([np.pad(grid, (0, width - len(grid)), "edge") for grid in grids])
        found, grids, pending = [], [], False
        for own_edges, parts, form in zip(edges, count(edges), shown, strict=True):
            ends, grid = np.concatenate([[-_FARTHEST], own_edges, [_FARTHEST]]), [0.0]
            found.append([dict[str, float | None].fromkeys(SHARES) for _ in parts])
            for figures, counts in zip(found[-1], parts, strict=True):
                for name, share in SHARES.items():
                    if (last := counts.sum() - 1) * min(share, 1 - share) < min_rows - 1:
                        continue
                    cells = np.searchsorted(
                        counts.cumsum(), [math.floor(last * share), math.ceil(last * share)], "right"
                    )
                    lows, highs = ends[cells], ends[cells + 1]
                    exact = highs - lows <= 1e-13 * np.abs(lows) + 2 / _FARTHEST
                    least, most = (
                        form(np.quantile(own, last * share % 1)) for own in (lows, np.where(exact, lows, highs))
                    )
                    grid += [*lows, *highs]
                    if least == most:
                        figures[name] = least
                        continue
                    pending = True
                    for low, high in zip(lows[~exact], highs[~exact], strict=True):
                        grid += [*tenths(low, high), float(_above(low))]
            grids.append(np.unique(grid))
        if not pending:
            break
    return found

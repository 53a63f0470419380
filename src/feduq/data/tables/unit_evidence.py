"""Recognising by its values, whatever its name, a column that tells people or things apart.

The rows of one unit are alike, and the unit with the next number is no more like it than any other. That tells a
numbering from a quantity, whose neighbouring values have similar rows.
"""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Column
from feduq.data.tables.unit_columns import ENOUGH_VALUES, as_numbers, names_no_unit, rough_count

MOST_WITNESSES = 40
_FIRST_ROWS = 100_000  # of a file, which are looked at
_MOST_VALUES, _MOST_ROWS = 300, 3000  # that are compared
_LARGEST = 0.25  # share of the rows that one unit may have
_MANY_RUNS = 50
_CONSTANT, _ALIKE = 0.95, 0.3  # shares of a witness's variance that lie between the values
_SMOOTH = 0.6  # the correlation of neighbouring values, from which a column acts as a quantity


@dataclass(frozen=True)
class UnitEvidence:
    """Judges a column by other columns of its table."""

    witnesses: tuple[Column, ...]

    def __call__(self, column: Column) -> tuple[int, int]:
        """Return roughly how many values the column has if it may tell units apart, and the same if it plainly does.

        A number is 0 where that is not so.
        """
        values = column.remembered(_first_rows)[0]
        rows = np.flatnonzero(~np.isnan(values))
        found, sizes = np.unique(values[rows], return_counts=True)
        if not ENOUGH_VALUES <= (count := len(found)) < 0.8 * len(rows) or sizes.max() > _LARGEST * len(rows):
            return 0, 0
        codes = pd.factorize(values[rows], sort=True)[0]
        in_runs = np.count_nonzero(np.diff(codes)) < 1.05 * count
        many = count**2 >= len(rows) or (in_runs and count >= _MANY_RUNS)  # a category has few values with many rows
        if not (in_runs or many):
            return 0, 0
        shared = np.flatnonzero(sizes > 1)[:_MOST_VALUES]
        compared = np.flatnonzero(np.isin(codes, shared))
        compared = compared[:: 1 + len(compared) // _MOST_ROWS]
        compared = compared[np.argsort(codes[compared], kind="stable")]
        others = (own.remembered(_first_rows) for own in self.witnesses if own is not column)
        shares = [_share_between(ranks[rows[compared]], codes[compared], ordered) for ranks, ordered in others]
        traits = sum(share >= _CONSTANT for share in shares)
        signs = min(2, traits + any(_ALIKE <= share < _CONSTANT for share in shares))
        plain, numbering = signs + in_runs + many >= 3, _is_numbering(column, found) and not names_no_unit(column.name)
        alike = plain or (numbering and (traits or (signs and in_runs)))
        return rough_count(count) * bool(alike), rough_count(count) * bool(plain and numbering)


def _first_rows(column: Column) -> tuple[Array, bool]:
    """Return the first cells as numbers, and whether those have an order, as words do not."""
    return as_numbers(column)[:_FIRST_ROWS].copy(), column.mostly("number") or column.mostly("date")


def _share_between(values: Array, codes: Index, ordered: bool) -> float:
    """Return the share of the variance that lies between the sorted codes: the ranks' intraclass correlation.

    It is 0 if neighbouring codes have similar values, or if the values hardly vary. Values that are not `ordered` are
    ranked along the codes, so that mere names for the codes count as similar.
    """
    filled = ~np.isnan(values)
    (levels, _), (codes, found) = pd.factorize(values[filled], sort=ordered), pd.factorize(codes[filled])
    counts, freedom = np.bincount(levels), len(levels) - len(found)
    if min(freedom, len(found)) < ENOUGH_VALUES or counts.max() > 0.9 * len(levels):
        return 0.0
    ranks = (counts.cumsum() - counts / 2)[levels]
    means = np.bincount(codes, ranks) / np.bincount(codes)
    # Steps between neighbours have twice the variance of independent values (von Neumann 1941).
    if np.square(np.diff(means)).mean() <= 2 * (1 - _SMOOTH) * means.var():
        return 0.0
    return float(1 - np.square(ranks - means[codes]).sum() / freedom / ranks.var(ddof=1))


def _is_numbering(column: Column, found: Array) -> bool:
    """Whether the distinct values look handed out: words with a number, or whole numbers that count up or are long."""
    if not column.mostly("number"):
        return not column.mostly("date") and all(re.search(r"\d", str(word)) for word in column.words[0][:_MOST_VALUES])
    first, span = found[0], np.ptp(found)
    if first < 0 or (found != found.round()).any():
        return False
    long = first >= 1e5 and found[-1] < 10 * first
    # A site may hold only every twentieth number of a shared numbering.
    return bool(long or span < 1.2 * len(found) or (span < 20 * len(found) and not span / 4 < first < 1000))

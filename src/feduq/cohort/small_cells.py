"""Choosing the cells of a table of counts to withhold, so that its totals give no small one away."""

import numpy as np

from feduq.data.rows import Array

# What it costs to withhold one more cell, beside its count: a site's, a total, and one that protects little.
_CELL, _TOTAL, _WEAK = 1e9, 1e10, 1e12


def withheld(counts: Array, min_rows: int) -> Array:
    """Return a mask [levels, sites + 1] for the counts [levels, sites] and, in the last column, their totals.

    Each column's sum is known to the reader. So a small cell gets three withheld partners, at the corners of a
    rectangle (Cox 1980). A row can be moved around those without changing anything that is shown.
    """
    table = np.column_stack([counts, counts.sum(1)])
    hidden = (table > 0) & (table < min_rows)
    is_total = np.arange(table.shape[1]) == counts.shape[1]
    for row, column in np.argwhere(hidden):
        cost = np.where(hidden, 0, table + np.where(is_total, _TOTAL, _CELL))
        costs = cost[:, [column]] + cost[[row]] + cost  # [levels, sites + 1], by the opposite corner
        # A total moves with its site's cell, and another site's cell against it.
        along, below = is_total | is_total[column], table[:, [column]]
        with_it, against = np.where(along, table[[row]], table), np.where(along, table, table[[row]])
        up, down = np.minimum(below, against), np.minimum(table[row, column], with_it)
        # A reader may know that a withheld cell is seldom empty, so the move should leave a row in each.
        costs += _WEAK * ((np.maximum(up, down) < 2) | (np.minimum(up, down) < 1)) + 10 * _WEAK * (up + down == 0)
        costs[row], costs[:, column] = np.inf, np.inf
        other_row, other_column = np.unravel_index(costs.argmin(), costs.shape)
        hidden[np.ix_([row, other_row], [column, other_column])] = True
    return hidden

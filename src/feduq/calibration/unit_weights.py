"""What a held-out row counts for, where the rows of one group or worker are not independent.

Rows of one unit are taken to have the correlation ρ. Then n of them tell as much as n / (1 + (n − 1) ρ) independent
rows (Kish's design effect). A row that stands alone counts as 1, and no unit for more than 1 / ρ, however large it is.
So the weights add up to a number of independent rows, which margins and priors can use as they would a count.
"""

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Index

ONE = 2**24  # the weight of an independent row. Weights are integers, so that their sums are exact under masks.
_CORRELATION = 0.25
_STEP = ONE // 4


def row_weights(units: Index | None, cells: Tensor) -> Tensor:
    """Return each row's weight, [N]. `units` [N] numbers the rows' units, and is None where each stands alone.

    `cells` [N] numbers the parts that are judged apart, such as the classes. A unit counts in each by its rows there.
    """
    if units is None or not len(units):
        return torch.full(cells.shape, ONE)
    pairs = cells.numpy() * (units.max() + 1) + units
    _, pair, rows = np.unique(pairs, return_inverse=True, return_counts=True)
    return torch.from_numpy(np.rint(ONE / (1 + (rows[pair] - 1) * _CORRELATION))).long()


def in_steps(weights: Tensor, chance: float) -> Tensor:
    """Move the weights [..., bins] to nearby bins so that all are multiples of a step, which no unit's size sets.

    A weight would otherwise tell how many rows its unit has, and so which site it is from. Every running sum along the
    bins is rounded at `chance`, which is in [0, 1), and so keeps its expected value.
    """
    steps = (weights.cumsum(-1) + int(chance * _STEP)) // _STEP
    return torch.diff(steps, prepend=steps.new_zeros((*steps.shape[:-1], 1))) * _STEP


def independent_rows(units: Index | None, rows: int) -> float:
    """Return the number of independent rows that these rows are worth."""
    return int(row_weights(units, torch.zeros(rows, dtype=torch.int64)).sum()) / ONE

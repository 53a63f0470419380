"""Harrell's C-index from sums that add up over sites.

A pair is comparable if one row's event comes before the other's time, or at its censoring. It is concordant if that row
has the higher risk. Pairs within one set of rows are counted exactly, and others from a histogram of times and risks.
"""

from typing import Any

import numpy as np
import scipy
import torch

from feduq.calibration.conformal import EDGES, Histogram
from feduq.data.rows import Array

_TIMES, _RISKS = 256, 512  # bins: of 4% of a time, and of 0.03 in log-odds
_GROUPS = 2 * _TIMES * _RISKS // len(EDGES)
PAIR_SUMS = ("pair_cells", "pair_times", "pair_correction")


def pair_sums(times: Array, events: Array, risks: Array) -> dict[str, Any]:
    """Return the sums for some rows, whose `times` are in horizons."""
    places = (16 * np.log2(times) + 0.625 * _TIMES).clip(0, _TIMES - 1)
    time_bins = np.floor(places + 1e-9).astype(np.int64)
    risk_bins = (32 * scipy.special.logit(risks) + _RISKS / 2).clip(0, _RISKS - 1).astype(np.int64)
    cells = torch.from_numpy((events * _TIMES + time_bins) * _RISKS + risk_bins)
    found = Histogram(torch.stack(cells.unique(return_counts=True)), _GROUPS)
    rests = (places - time_bins)[events]
    moments = np.array([np.bincount(time_bins[events], rests**power, _TIMES) for power in (1, 2)], float)
    correction = exact_pairs(times, events, risks) - _binned_pairs(found, moments)
    return dict(zip(PAIR_SUMS, (found, moments, correction), strict=True))


def c_index(cells: Histogram, moments: Array, correction: Array) -> float | None:
    """Return the C-index from the total of `pair_sums`, or None if no pair is comparable."""
    concordant, comparable = _binned_pairs(cells, moments) + correction
    return float(np.clip(concordant / comparable, 0, 1)) if comparable > 1e-3 else None


def exact_pairs(times: Array, events: Array, risks: Array) -> Array:
    """Count the concordant pairs, with half of those of equal risk, and the comparable ones: [2].

    Two ranks in time first differ in one bit, so each bit has its own pairs, which one sort counts.
    """
    order = np.unique(2 * np.unique(times, return_inverse=True)[1] + ~events, return_inverse=True)[1]
    ranks, rows, counts = np.unique(risks, return_inverse=True)[1], len(risks), np.zeros(2)
    for bit in range(int(order.max(initial=0)).bit_length()):
        starts, is_later = (order >> bit + 1) * rows, (order >> bit) % 2 == 1
        later, first = np.sort((starts + ranks)[is_later]), events & ~is_later
        ends = (0, ranks[first], ranks[first] + 1, rows)
        none, lower, equal, every = (np.searchsorted(later, starts[first] + own).sum() for own in ends)
        counts += (lower + equal) / 2 - none, every - none
    return counts


def _binned_pairs(cells: Histogram, moments: Array) -> Array:
    """Within a bin of time, half of the pairs count as in either order, unless its events all have one time."""
    if not cells.filled.numel():
        return np.zeros(2)
    places, counts = cells.filled.numpy()
    times, at = np.unique(places // _RISKS % _TIMES, return_inverse=True)
    grid = np.zeros((2, len(times), _RISKS))
    grid[places // (_RISKS * _TIMES), at, places % _RISKS] = counts
    censored, events = grid
    rows, (sums, squares) = events.sum(1), moments[:, times]
    apart = (squares - sums**2 / rows.clip(min=1) > 1e-6 * rows)[:, None]
    everyone = censored + events
    later = everyone[::-1].cumsum(0)[::-1] - everyone + np.where(apart, everyone / 2, censored)
    themselves = (events * apart).sum() / 2
    concordant, comparable = (events * (later.cumsum(1) - later / 2)).sum(), rows @ later.sum(1)
    return np.array([concordant - themselves / 2, comparable - themselves])

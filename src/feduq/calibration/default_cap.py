"""The confidence that an ok answer needs where no `max_error` is set.

The error of a held-out answer is taken from a logistic curve of its calibrated confidence. A class's cap is the lowest
confidence at which the answers that reach it have a fitted error, plus a margin, of at most 1 − `coverage`. A fit moves
less with the seed than a count does. But it can be wrong, so the counts decide where they are clearly worse. This is a
measured rule, and no theorem.
"""

import math

import numpy as np
import scipy
import torch
from torch import Tensor

from feduq.calibration.unit_weights import ONE
from feduq.data.rows import Array

FEWEST_ANSWERS = 10  # that must reach a cap
MARGIN = 0.5  # standard errors, which are added to the error
_CLEARLY = 1.5  # standard errors, by which the counted error must exceed the limit to overrule the fit
_POOLED_BELOW = 50  # answers; the classes with fewer share one cap
_SLOPE_STD = 0.5  # of its prior
# The log-odds at which each bin begins, from the surest down. Bins are 0.03 wide near 0. The last holds all below it.
_STARTS = np.sinh(np.arange(120, -80, -1) * 0.03)


def confidence_counts(log_odds: Tensor, labels: Tensor, wrong: Tensor, weights: Tensor, classes: int) -> Tensor:
    """Sum the weights of the right and of the wrong answers by class and confidence: [2, classes, bins].

    `labels` [N] holds the likeliest classes, and `log_odds` [N] how sure the model is of them.
    """
    bins = torch.from_numpy(np.searchsorted(-_STARTS, -log_odds.numpy())).clamp(max=len(_STARTS) - 1)
    counts = torch.zeros(2, classes, len(_STARTS), dtype=torch.int64)
    return counts.index_put_((wrong.long(), labels, bins), weights, accumulate=True)


def default_cap(counts: Tensor, limit: float) -> Tensor:
    """Return the log-odds that each class's ok answers need, [classes], or infinity where none shows the `limit`."""
    sums = counts.numpy() / ONE
    few = sums.sum((0, 2)) < _POOLED_BELOW
    right, wrong = np.concatenate([sums[:, ~few], sums[:, few].sum(1, keepdims=True)], 1)  # [pools, bins]
    answers = right + wrong
    reached = answers.cumsum(1).clip(min=1e-9)
    fitted, deviation = (own / reached for own in _fitted_errors(answers, wrong))
    counted = wrong.cumsum(1) / reached - _CLEARLY * np.sqrt(limit * (1 - limit) / reached)
    passes = (np.maximum(fitted + MARGIN * deviation, counted) <= limit) & (reached > FEWEST_ANSWERS - 1e-3)
    # Past the least sure answer nothing is known, so a cap does not follow it below even odds.
    caps = np.where(passes & ((answers > 0) | (_STARTS >= 0)), _STARTS, math.inf).min(1)
    return torch.from_numpy(caps[np.where(few, -1, np.cumsum(~few) - 1)])


def share_reaching(counts: Tensor, caps: Tensor) -> float:
    """Return the share of the counted answers that reach the cap of their class."""
    return float((counts * (torch.from_numpy(_STARTS) >= caps[:, None])).sum() / counts.sum().clamp(min=1))


def _fitted_errors(answers: Array, wrong: Array) -> tuple[Array, Array]:
    """Return the fitted number of wrong answers down to each bin, and its standard error: [pools, bins] each.

    The scaling has fitted the intercept. Its slope is fitted again, with a wider prior and to just these answers.
    """
    odds = _STARTS - np.gradient(_STARTS) / 2  # in the middle of each bin
    rows, mistakes = answers.sum(0), wrong.sum(0)

    def gradient(slope: float) -> float:
        return float(odds @ (mistakes - rows * scipy.special.expit(-slope * odds)) + (slope - 1) / _SLOPE_STD**2)

    slope = scipy.optimize.brentq(gradient, 0, 1e9) if gradient(0) < 0 else 0.0
    errors = answers * scipy.special.expit(-slope * odds)
    curvature, terms = errors * scipy.special.expit(slope * odds), np.stack([odds, np.ones_like(odds)])
    covariance = np.linalg.inv(terms * curvature.sum(0) @ terms.T + np.diag([_SLOPE_STD**-2, 1.0]))
    change = (curvature * terms[:, None]).cumsum(2)  # of the errors, with the slope and with the intercept
    return errors.cumsum(1), np.sqrt(np.einsum("ipb,ij,jpb->pb", change, covariance, change))

"""Metrics of uncertainty scores and of predicted probabilities.

`negatives` and `positives` are the scores of two sets of rows, and a metric of them is None if either is empty.
`probabilities` is [N, K], and `labels` [N] holds its column numbers.
"""

from importlib import import_module
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

from feduq.errors import FeduqError

__all__ = ["aupr", "auroc", "brier", "ece", "fpr95", "nll"]

Floats = NDArray[np.float64]


def auroc(negatives: ArrayLike, positives: ArrayLike) -> float | None:
    """Return the area under the ROC curve: the chance that a positive scores above a negative. A tie counts half."""
    ranked = _ranking(negatives, positives)
    return None if ranked is None else float(_sklearn().roc_auc_score(*ranked))


def aupr(negatives: ArrayLike, positives: ArrayLike) -> float | None:
    """Return the area under the precision-recall curve, as the average precision in finding the positives."""
    ranked = _ranking(negatives, positives)
    return None if ranked is None else float(_sklearn().average_precision_score(*ranked))


def fpr95(negatives: ArrayLike, positives: ArrayLike) -> float | None:
    """Return the share of negatives flagged by the highest threshold that flags 95% of the positives."""
    ranked = _ranking(negatives, positives)
    if ranked is None:
        return None
    false, true, _ = _sklearn().roc_curve(*ranked, drop_intermediate=False)
    return float(false[np.searchsorted(true, 0.95)])


def nll(probabilities: ArrayLike, labels: ArrayLike) -> float:
    """Return the mean negative log-likelihood in nats. A probability of 0 counts as the smallest float64."""
    p, y = _answers(probabilities, labels)
    return float(-np.log(np.maximum(p[np.arange(len(y)), y], np.finfo(float).tiny)).mean())


def brier(probabilities: ArrayLike, labels: ArrayLike) -> float:
    """Return the Brier score: the mean squared distance from the one-hot label, summed over classes."""
    p, y = _answers(probabilities, labels)
    return float(((p**2).sum(1) - 2 * p[np.arange(len(y)), y] + 1).mean())


def ece(probabilities: ArrayLike, labels: ArrayLike, bins: int = 15) -> float:
    """Return the expected calibration error of the top class, over bins (a, b] of equal width."""
    p, y = _answers(probabilities, labels)
    if bins < 1:
        raise FeduqError("bins must be at least 1.")
    rows, confidence, accuracy = _reliability(p.max(1), p.argmax(1) == y, bins)
    return float(rows @ np.abs(confidence - accuracy) / len(y))


def _sklearn() -> ModuleType:
    """Return scikit-learn's metrics. Importing them takes a second, which a prediction must not pay."""
    return import_module("sklearn.metrics")


def _reliability(confidence: Floats, right: NDArray[np.bool_], bins: int) -> tuple[Floats, Floats, Floats]:
    """Return the row count, mean confidence and accuracy of each bin that holds a row."""
    index = np.searchsorted(np.linspace(0, 1, bins + 1)[1:-1], confidence)
    rows, sure, correct = (np.bincount(index, w, bins) for w in (np.ones(len(right)), confidence, right))
    used = rows > 0
    return rows[used].astype(float), sure[used] / rows[used], correct[used] / rows[used]


def _ranking(negatives: ArrayLike, positives: ArrayLike) -> tuple[NDArray[np.bool_], Floats] | None:
    """Return a mask of the positives and all scores, as scikit-learn takes them, or None if either set is empty."""
    low, high = np.asarray(negatives, float).ravel(), np.asarray(positives, float).ravel()
    scores = np.concatenate([low, high])
    if not np.isfinite(scores).all():
        raise FeduqError("The scores hold NaN or infinity.")
    return (np.arange(len(scores)) >= len(low), scores) if len(low) and len(high) else None


def _answers(probabilities: ArrayLike, labels: ArrayLike) -> tuple[Floats, NDArray[np.int64]]:
    """Check probabilities [N, K] and labels [N], and return them as arrays."""
    p, y = np.asarray(probabilities, float), np.asarray(labels)
    if p.ndim != 2 or y.shape != p.shape[:1] or not len(y):
        raise FeduqError(f"Expected [N, K] probabilities and [N] labels, but got {p.shape} and {y.shape}.")
    if not np.isin(y, np.arange(p.shape[1])).all():
        raise FeduqError(f"Labels must be column numbers from 0 to {p.shape[1] - 1}.")
    if not ((p >= 0) & (p <= 1 + 1e-6)).all():
        raise FeduqError("Probabilities must lie between 0 and 1. Apply a softmax to logits first.")
    return p, y.astype(np.int64)

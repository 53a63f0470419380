"""Whether predicted risks come true: the calibration slope, intercept and curve (Van Calster et al. 2019).

With two classes the risk is that of the second. With more, it is the chance that the likeliest class is the true one.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from feduq.calibration.statuses import log_odds
from feduq.data.rows import Array
from feduq.evaluation.confidence_intervals import normal_interval
from feduq.evaluation.metrics.bins import binned, calibration_curve
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction

_SUREST = 36.0  # log-odds past which a float64 probability is 1


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    if (p := prediction.probabilities) is None:
        return {}
    event = np.ones(len(p), np.int64) if p.shape[1] == 2 else p.argmax(1)
    odds = log_odds(p, event).numpy().clip(-_SUREST, _SUREST)
    return binned(odds, log_odds=odds, predicted=p[np.arange(len(p)), event], observed=truth == event)


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    used = sums["rows"] > 0
    rows, predicted, observed = (sums[name][used] for name in ("rows", "predicted", "observed"))
    odds, ones = sums["log_odds"][used] / rows, np.ones(len(rows))
    fits = {
        "slope": _logistic(np.column_stack([odds, ones]), 0 * odds, rows, observed),
        "intercept": _logistic(ones[:, None], odds, rows, observed),  # with the slope held at 1
    }
    means = {"predicted": float(predicted.sum() / rows.sum()), "observed": float(observed.sum() / rows.sum())}
    return {
        "calibration": {name: fit and fit[0] for name, fit in fits.items()} | means,
        "intervals": {name: fit and normal_interval(*fit) for name, fit in fits.items()},
        "curves": {"calibration": calibration_curve(rows, predicted, observed)},
    }


def _logistic(x: Array, offset: Array, rows: Array, events: Array) -> tuple[float, float] | None:
    """Fit a logistic regression to counts by Newton's method, and return its first coefficient with its variance.

    Return None where the likelihood has no maximum, as when the classes are separated.
    """

    def loss(weights: Array) -> float:
        return float(rows @ np.logaddexp(0, x @ weights + offset) - events @ (x @ weights + offset))

    weights = np.zeros(x.shape[1])
    for _ in range(30):
        p = expit(x @ weights + offset)
        information = x.T @ (x * (rows * p * (1 - p))[:, None])
        if np.linalg.eigvalsh(information)[0] < 1e-9:
            return None
        covariance = np.linalg.inv(information)
        step = covariance @ x.T @ (events - rows * p)
        if math.hypot(*step) < 1e-6:
            return float(weights[0]), float(covariance[0, 0])
        while loss(weights + step) > loss(weights) + 1e-9:
            step /= 2
        weights += step
    return None


RISK_CALIBRATION = Metric(_sums, _figures)

"""Whether predicted risks and numbers come true: the calibration slope, intercept and curve (Van Calster et al. 2019).

With two classes the risk is that of the second. With more, it is the chance that the likeliest class is the true one.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from feduq.calibration.confidence_intervals import normal_interval
from feduq.calibration.statuses import log_odds
from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext, binned, calibration_curve
from feduq.tasks.prediction import Prediction, present

_SUREST = 36.0  # log-odds past which a float64 probability is 1


def _risk_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    p = present(prediction.probabilities)
    event = np.ones(len(p), np.int64) if p.shape[1] == 2 else p.argmax(1)
    odds = log_odds(p, event).numpy().clip(-_SUREST, _SUREST)
    weights, observed = context.task.truth_weights(truth), context.task.outcome(truth) == event
    values = {"weights": 1, "log_odds": odds, "predicted": p[np.arange(len(p)), event], "observed": observed}
    return binned(odds, **{name: weights * own for name, own in values.items()}) | {"squares": weights @ weights}


def _risk_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    used = sums["weights"] > 0
    rows, predicted, observed = (sums[name][used] for name in ("weights", "predicted", "observed"))
    wider = float(sums["squares"] / rows.sum())  # unequal weights tell less than as many rows
    odds, ones = sums["log_odds"][used] / rows, np.ones(len(rows))
    fits = {
        "slope": _logistic(np.column_stack([odds, ones]), 0 * odds, rows, observed),
        "intercept": _logistic(ones[:, None], odds, rows, observed),  # with the slope held at 1
    }
    means = {"predicted": float(predicted.sum() / rows.sum()), "observed": float(observed.sum() / rows.sum())}
    return {
        "calibration": {name: fit and fit[0] for name, fit in fits.items()} | means,
        "intervals": {name: fit and normal_interval(fit[0], wider * fit[1]) for name, fit in fits.items()},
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


RISK_CALIBRATION = Metric(_risk_sums, _risk_figures, listed=True)


def _regression_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    mean = present(prediction.mean)
    errors = truth - mean
    sums = binned(context.task.mean_position(mean), predicted=mean, observed=truth)
    return sums | {
        "products": np.array([mean @ mean, truth @ truth, mean @ truth, errors @ errors, errors**2 @ errors**2])
    }


def _regression_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    rows = int(sums["rows"].sum())
    predicted, observed = float(sums["predicted"].sum() / rows), float(sums["observed"].sum() / rows)
    pp, yy, py, mse, fourth = (sums["products"] / rows).tolist()
    spread, variance, covariance = pp - predicted**2, max(0.0, yy - observed**2), py - predicted * observed
    slope, intercept = covariance / spread if spread > 1e-12 * pp else None, observed - predicted

    def of_mean(variance: float, fitted: int) -> float:
        return variance / (rows - fitted) if rows > fitted else math.inf

    squared = normal_interval(mse, of_mean(fourth - mse**2, 1))
    intervals = {
        "rmse": squared and [math.sqrt(max(0.0, end)) for end in squared],
        "slope": None if slope is None else normal_interval(slope, of_mean(variance / spread - slope**2, 2)),
        "intercept": normal_interval(intercept, of_mean(mse - intercept**2, 1)),
    }
    return {
        "auroc": None,
        "baseline": {"rmse": math.sqrt(variance)},
        "calibration": {"slope": slope, "intercept": intercept, "predicted": predicted, "observed": observed},
        "intervals": intervals,
        "curves": {"calibration": calibration_curve(sums["rows"], sums["predicted"], sums["observed"])},
    }


REGRESSION_CALIBRATION = Metric(_regression_sums, _regression_figures, listed=True)

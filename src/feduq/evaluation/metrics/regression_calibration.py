"""How a regression's predictions line up with the truth, and the RMSE that the mean of the targets would have."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.confidence_intervals import normal_interval
from feduq.evaluation.metrics.bins import binned, calibration_curve
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction
from feduq.tasks.regression import Regression


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    if not isinstance(task := context.task, Regression) or (mean := prediction.mean) is None:
        return {}
    errors = truth - mean
    sums = binned((mean - task.target_mean) / task.target_std, predicted=mean, observed=truth)
    return sums | {
        "products": np.array([mean @ mean, truth @ truth, mean @ truth, errors @ errors, errors**2 @ errors**2])
    }


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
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


REGRESSION_CALIBRATION = Metric(_sums, _figures)

"""The task's own figures, such as accuracy or RMSE, NLL and coverage."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    squared = np.square(context.task.errors(prediction, truth)).sum()
    return {"rows": len(truth), "squared_errors": squared, **context.task.metric_sums(prediction, truth)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, rows = context.task, int(sums["rows"])
    return {
        "rows": rows,
        task.headline: task.quality(float(sums["squared_errors"]), rows or 1),
        **task.metrics(sums, rows),
    }


QUALITY = Metric(_sums, _figures)

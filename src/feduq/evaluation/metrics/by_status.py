"""The share and the quality of the answers of each status, and the share of each unfamiliar set that is marked so."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import ratio


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Sum the rows and the squared errors of each status, [statuses] each."""
    if prediction.status is None:
        return {}
    marked = prediction.status == np.array(context.task.statuses)[:, None]  # [statuses, N]
    return {"rows": marked.sum(1), "squared_errors": marked @ np.square(context.task.errors(prediction, truth))}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, counts = context.task, sums["rows"].tolist()
    statuses = {
        status: {"share": ratio(rows, sum(counts)), task.headline: task.quality(squared, rows) if rows else None}
        for status, rows, squared in zip(task.statuses, counts, sums["squared_errors"].tolist(), strict=True)
    }
    flagged = {name: float(np.mean(prediction.status == "unfamiliar")) for name, prediction in context.ood.items()}
    return {"status": statuses, "unfamiliar": flagged}


BY_STATUS = Metric(_sums, _figures)

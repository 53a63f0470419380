"""The error of the answers that are kept, as the least sure ones are left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.metrics.bins import binned, merged
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction

_POINTS = 20


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    task = context.task
    return binned(task.doubt(prediction), squared_errors=np.square(task.errors(prediction, truth)))


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    rows, squared = (np.cumsum(part).tolist() for part in merged(_POINTS, sums["rows"], sums["squared_errors"]))
    curve = {
        "share": [kept / rows[-1] for kept in rows],
        context.task.headline: list(map(context.task.quality, squared, rows)),
    }
    return {"curves": {"answered": curve}}


RISK_COVERAGE = Metric(_sums, _figures)

"""The confusion matrix, with a row for each true class and a column for each predicted one."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction

_MOST_CLASSES = 30  # a larger matrix cannot be read


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    if not 0 < (classes := len(context.task.classes)) <= _MOST_CLASSES:
        return {}
    cells = (truth * classes + context.task.predicted_classes(prediction))[truth >= 0]
    return {"counts": np.bincount(cells, minlength=classes**2).reshape(classes, classes)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    return {"confusion": sums["counts"].tolist()}


CONFUSION = Metric(_sums, _figures)

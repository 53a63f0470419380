"""What follows from acting on every row whose risk reaches a threshold, for two classes.

The net benefit at a threshold t is TP/n − FP/n × t/(1 − t) (Vickers and Elkin 2006).
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.task import ratio

THRESHOLDS = np.concatenate([np.arange(1, 10) / 1000, np.arange(1, 100) / 100])


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Sum the rows of each class by the number of thresholds that their risk reaches, [2, thresholds + 1]."""
    if len(context.task.classes) != 2:
        return {}
    true, weights = context.task.outcome(truth), context.task.truth_weights(truth)
    cells = true * (len(THRESHOLDS) + 1) + np.searchsorted(THRESHOLDS, present(prediction.probabilities)[:, 1], "right")
    counts = np.bincount(cells[true >= 0], weights[true >= 0], 2 * len(THRESHOLDS) + 2)
    return {"counts": counts.astype(float).reshape(2, -1)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    reaching = sums["counts"][:, ::-1].cumsum(1)[:, ::-1]
    (others, cases), (false, true) = reaching[:, 0], reaching[:, 1:]
    spared, missed = sums["counts"].cumsum(1)[:, :-1]
    if not others + cases:
        return {}
    odds, ones = THRESHOLDS / (1 - THRESHOLDS), np.ones(len(THRESHOLDS))
    shares = {
        "flagged": (true + false, (others + cases) * ones),
        "sensitivity": (true, cases * ones),
        "specificity": (spared, others * ones),
        "ppv": (true, true + false),
        "npv": (spared, spared + missed),
        "net_benefit": (true - false * odds, (others + cases) * ones),
        "net_benefit_of_all": (cases - others * odds, (others + cases) * ones),
    }
    curve = {"threshold": THRESHOLDS.tolist()} | {name: [*map(ratio, *pair)] for name, pair in shares.items()}
    return {"curves": {"thresholds": curve}}


BY_THRESHOLD = Metric(_sums, _figures, listed=True)

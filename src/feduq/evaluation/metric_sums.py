"""All metrics, and the one path from predictions to figures: a summary of the rows, which adds up over sites."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram
from feduq.data.rows import Array
from feduq.evaluation.metrics.by_class import BY_CLASS, CONFUSION
from feduq.evaluation.metrics.calibration_curves import REGRESSION_CALIBRATION, RISK_CALIBRATION
from feduq.evaluation.metrics.detection import DETECTION
from feduq.evaluation.metrics.metric import ExactScores, MetricContext
from feduq.evaluation.metrics.overall import BY_STATUS, LAST_KNOWN, QUALITY, RISK_COVERAGE, UNCALIBRATED_ECE
from feduq.evaluation.metrics.thresholds import BY_THRESHOLD
from feduq.tasks.prediction import Prediction

METRICS = {
    "quality": QUALITY,
    "detection": DETECTION,
    "by_status": BY_STATUS,
    "by_class": BY_CLASS,
    "uncalibrated_ece": UNCALIBRATED_ECE,
    "risk_calibration": RISK_CALIBRATION,
    "regression_calibration": REGRESSION_CALIBRATION,
    "last_known": LAST_KNOWN,  # its baseline replaces that of the metrics above
    "confusion": CONFUSION,
    "by_threshold": BY_THRESHOLD,
    "risk_coverage": RISK_COVERAGE,
}
# Those that are also given for each worker and test set.
OF_A_PART = ("quality", "by_status", "by_class", "risk_calibration", "regression_calibration", "last_known")


Summary = dict[str, dict[str, Tensor | Histogram | ExactScores]]  # each metric's sums


def summarise(
    prediction: Prediction, truth: Array, context: MetricContext, metrics: Iterable[str] = METRICS
) -> Summary:
    """Return the sums of those metrics over some rows. A metric that does not apply is left out."""
    own = (name for name in metrics if not METRICS[name].listed or name in context.task.own_metrics)
    found = {name: METRICS[name].sums(prediction, truth, context) for name in own}
    return {
        name: {
            key: value if hasattr(value, "by_group") else torch.from_numpy(np.array(value))
            for key, value in sums.items()
        }
        for name, sums in found.items()
        if sums
    }


def figures(summary: Summary, context: MetricContext) -> dict[str, Any]:
    """Return the entries of a run in results.json that follow from a summary of at least one row."""
    result: dict[str, Any] = {}
    if not float(cast(Tensor, summary["quality"]["weights"])) and row_count(summary):  # no row's truth is known
        return {"rows": row_count(summary), context.task.headline: None}
    found = {
        name: METRICS[name].figures({k: v.numpy() if isinstance(v, Tensor) else v for k, v in sums.items()}, context)
        for name, sums in summary.items()
    }
    for own in (*found.values(), found["quality"]):  # the task's own figures come first, and have the last word
        for key, value in own.items():  # several metrics give intervals and curves
            result[key] = result[key] | value if isinstance(result.get(key), dict) else value
    return result


def part_figures(summary: Summary, context: MetricContext) -> dict[str, Any]:
    """Return the figures of one worker or test set, which are fewer than those of a run."""
    return figures({name: sums for name, sums in summary.items() if name in OF_A_PART}, replace(context, ood={}))


def row_count(summary: Summary) -> int:
    """Return the number of rows that a summary stands for."""
    rows = summary["quality"]["rows"]
    assert isinstance(rows, Tensor)
    return int(rows)

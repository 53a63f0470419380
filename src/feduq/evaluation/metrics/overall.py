"""The task's own figures, such as accuracy or RMSE: over all rows, by status, and as unsure answers are left out."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext, binned, merged
from feduq.tasks.classification import confidence_gaps
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.task import ratio


def _quality_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    squared = np.square(context.task.errors(prediction, truth)).sum()
    return {"rows": len(truth), "squared_errors": squared, **context.task.metric_sums(prediction, truth)}


def _quality_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, rows = context.task, int(sums["rows"])
    return {
        "rows": rows,
        task.headline: task.quality(float(sums["squared_errors"]), rows or 1),
        **task.metrics(sums, rows),
    }


QUALITY = Metric(_quality_sums, _quality_figures)


def _last_known_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Sum the errors of a forecast that repeats the last known value. Where none is known, the model's own count."""
    if (known := prediction._last_known) is None:
        return {}
    errors = np.abs(known - truth) if truth.dtype.kind == "f" else 1.0 * (known != truth)
    errors = np.where(np.isnan(known), context.task.errors(prediction, truth), errors)
    return {"rows": len(truth), "squared_errors": np.square(errors).sum()}


def _last_known_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    quality = context.task.quality(float(sums["squared_errors"]), int(sums["rows"]) or 1)
    return {"baseline": {context.task.headline: quality, "answer": "last known value"}}


LAST_KNOWN = Metric(_last_known_sums, _last_known_figures)


def _ece_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Undo the calibration, and sum the gaps between confidence and accuracy."""
    if context.calibrated.calibration is None:
        return {}
    before = context.calibrated.scaling.undone(torch.from_numpy(present(prediction.probabilities)))
    return {"rows": len(truth), "gaps": confidence_gaps(before.numpy(), truth)}


def _ece_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    temperature = context.calibrated.scaling.temperature
    return {"temperature": temperature, "ece_uncalibrated": ratio(np.abs(sums["gaps"]).sum(), sums["rows"])}


UNCALIBRATED_ECE = Metric(_ece_sums, _ece_figures, listed=True)


def _status_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Sum the rows and the squared errors of each status, [statuses] each."""
    if prediction.status is None:
        return {}
    marked = prediction.status == np.array(context.task.statuses)[:, None]  # [statuses, N]
    return {"rows": marked.sum(1), "squared_errors": marked @ np.square(context.task.errors(prediction, truth))}


def _status_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, counts = context.task, sums["rows"].tolist()
    statuses = {
        status: {"share": ratio(rows, sum(counts)), task.headline: task.quality(squared, rows) if rows else None}
        for status, rows, squared in zip(task.statuses, counts, sums["squared_errors"].tolist(), strict=True)
    }
    flagged = {name: float(np.mean(prediction.status == "unfamiliar")) for name, prediction in context.ood.items()}
    return {"status": statuses, "unfamiliar": flagged}


BY_STATUS = Metric(_status_sums, _status_figures)


_POINTS = 20


def _risk_coverage_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    task = context.task
    return binned(task.doubt(prediction), squared_errors=np.square(task.errors(prediction, truth)))


def _risk_coverage_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    rows, squared = (np.cumsum(part).tolist() for part in merged(_POINTS, sums["rows"], sums["squared_errors"]))
    curve = {
        "share": [kept / rows[-1] for kept in rows],
        context.task.headline: list(map(context.task.quality, squared, rows)),
    }
    return {"curves": {"answered": curve}}


RISK_COVERAGE = Metric(_risk_coverage_sums, _risk_coverage_figures)

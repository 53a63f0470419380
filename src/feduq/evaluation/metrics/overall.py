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
    weights, squared = _weighted_errors(prediction, truth, context)
    sums = {"rows": len(truth), "weights": weights.sum(), "squared_errors": squared.sum()}
    return sums | context.task.metric_sums(prediction, truth)


def _weighted_errors(prediction: Prediction, truth: Array, context: MetricContext) -> tuple[Array, Array]:
    """Return each row's weight, and its weight times its squared error: [N] each."""
    weights = context.task.truth_weights(truth)
    return weights, weights * np.square(context.task.errors(prediction, truth))


def _quality_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, rows = context.task, int(sums["rows"])
    return {
        "rows": rows,
        task.headline: task.quality(float(sums["squared_errors"]), float(sums["weights"]) or 1),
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
    weights, squared = _weighted_errors(prediction, truth, context)
    return {"rows": marked.sum(1), "weights": marked @ weights, "squared_errors": marked @ squared}


def _status_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    task, (counts, weights, errors) = (
        context.task,
        (sums[own].tolist() for own in ("rows", "weights", "squared_errors")),
    )
    statuses = {
        status: {"share": ratio(rows, sum(counts)), task.headline: task.quality(squared, weight) if weight else None}
        for status, rows, weight, squared in zip(task.statuses, counts, weights, errors, strict=True)
    }
    flagged = {name: float(np.mean(prediction.status == "unfamiliar")) for name, prediction in context.ood.items()}
    return {"status": statuses, "unfamiliar": flagged}


BY_STATUS = Metric(_status_sums, _status_figures)


_POINTS = 20


def _risk_coverage_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    weights, squared = _weighted_errors(prediction, truth, context)
    return binned(context.task.doubt(prediction), weights=weights, squared_errors=squared)


def _risk_coverage_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    rows, squared = (np.cumsum(part).tolist() for part in merged(_POINTS, sums["weights"], sums["squared_errors"]))
    curve = {
        "share": [kept / rows[-1] for kept in rows],
        context.task.headline: list(map(context.task.quality, squared, rows)),
    }
    return {"curves": {"answered": curve}}


RISK_COVERAGE = Metric(_risk_coverage_sums, _risk_coverage_figures)

"""Telling the user, at the end of `fit`, how the model did on the held-out rows, and recording its predictions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feduq.config.settings import parse_settings
from feduq.errors import warn
from feduq.evaluation.metric_sums import Summary, figures, row_count
from feduq.evaluation.metrics.metric import MetricContext, merged
from feduq.evaluation.weaknesses import describe_ok, describe_sensitivity, weaknesses
from feduq.federation.coordinator import Coordinator
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.statistics.evaluation_sums import HeldOutSums
from feduq.tasks.task import Task

FEWEST_ROWS = 20  # with fewer, the warning that they are too few says all
_FEWEST_BINS = 8  # that predictions must span, for their spread within each bin not to count
_MOST_BANDS = 5  # of risk
_ON_THE_CARD = (
    "rows",
    "accuracy",
    "auroc",
    "ece",
    "rmse",
    "mae",
    "coverage",
    "baseline",
    "intervals",
    "status",
    "classes",
)


def check_on_held_out(model: TrainedModel, coordinator: Coordinator) -> TrainedModel:
    """Log how often ok answers were wrong, and warn of weaknesses.

    Return the model with the exchange's bytes, the figures for its card, and the mix of predictions for `monitor`.
    """
    calibrated, task = model.calibrated, model.schema.task
    if calibrated.calibration is None or coordinator.setup.private:
        return model
    summary, cost = coordinator.total(HeldOutSums(model.posterior, calibrated))
    run = figures(summary, MetricContext(task, calibrated, 0.0, exact=False)) if row_count(summary) else {}
    if row_count(summary) >= FEWEST_ROWS and "calibration" in run:
        run |= model.record.remarks
        tell_figures(task, run, model.record.config, "held-out rows")
        held_out = kept_figures(task, summary, run, model.record.config, "held-out rows")
        model = replace(model, record=replace(model.record, held_out=held_out))
    return replace(model, calibrated=replace(calibrated, bytes=calibrated.bytes + cost.bytes_up + cost.bytes_down))


def kept_figures(
    task: Task, summary: Summary, run: Mapping[str, Any], config: Mapping[str, Any], rows: str
) -> dict[str, Any]:
    """Return the figures and weaknesses that a model keeps for its card, and its mix of predictions for `monitor`."""
    kept = {name: run[name] for name in (*_ON_THE_CARD, task.headline, *task.own_figures) if name in run}
    if "status" in kept:  # the size of the errors of one status may be a single row's
        kept["status"] = {
            name: {k: own[k] for k in own if k in ("share", "accuracy")} for name, own in run["status"].items()
        }
    if "risk_calibration" in task.own_metrics:
        kept["risks"] = _risk_bands(
            summary["risk_calibration"], parse_settings({"min_rows": config.get("min_rows")}).min_rows
        )
    return kept | {"weaknesses": weaknesses(task, run, config, rows), "predictions": _mix_of_predictions(summary, run)}


def _risk_bands(sums: Mapping[str, Any], min_rows: int) -> list[dict[str, float]]:
    """Return the mean risk and the observed rate in as many bands as the rows allow, so that none has few rows."""
    bins = [np.asarray(sums[name]) for name in ("weights", "predicted", "observed")]
    for count in range(_MOST_BANDS, 0, -1):
        if (bands := merged(count, *bins))[0].min() >= max(FEWEST_ROWS, min_rows):
            return [{"rows": int(n), "predicted": p / n, "observed": y / n} for n, p, y in np.transpose(bands).tolist()]
    return []


def _mix_of_predictions(summary: Summary, run: Mapping[str, Any]) -> dict[str, Any]:
    """Return how often each class was predicted, and the mean and spread of a predicted number or of a risk."""
    predicted = {label: own["predicted"] for label, own in run.get("classes", {}).items()}
    mix = {"rows": run["rows"]} | ({"classes": predicted} if predicted else {})
    if len(predicted) <= 2:
        bins = next(sums for sums in summary.values() if "predicted" in sums)
        rows, sums, mean = (
            np.asarray(bins.get("weights", bins["rows"])),
            np.asarray(bins["predicted"]),
            run["calibration"]["predicted"],
        )
        variance = np.average((sums / np.where(rows, rows, 1) - mean) ** 2, weights=rows)
        mix |= {"mean": mean, "std": float(variance) ** 0.5 if np.ptp(np.flatnonzero(rows)) >= _FEWEST_BINS else None}
    return mix


def tell_figures(task: Task, run: Mapping[str, Any], config: Mapping[str, Any], rows: str) -> None:
    """Log the AUROC, the sensitivity and how often ok answers were wrong on those rows, and warn of weaknesses."""
    auroc = run["auroc"] is not None and f"The AUROC for the outcome is {run['auroc']:.3f} on the {rows}."
    for sentence in filter(None, (auroc, describe_sensitivity(run, config), describe_ok(task, run, rows))):
        log.info(sentence)
    for sentence in weaknesses(task, run, config, rows):
        warn(sentence)

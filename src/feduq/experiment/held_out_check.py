"""Telling the user, at the end of `fit`, how the model did on the held-out rows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from feduq.errors import warn
from feduq.evaluation.metric_sums import figures, row_count
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.weaknesses import describe_ok, describe_sensitivity, weaknesses
from feduq.federation.coordinator import Coordinator
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.statistics.evaluation_sums import HeldOutSums

FEWEST_ROWS = 20  # with fewer, the warning that they are too few says all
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
    """Log how often ok answers were wrong, and warn of weaknesses. Return the model with the figures and their cost."""
    calibrated = model.calibrated
    if calibrated.calibration is None or coordinator.setup.private:
        return model
    summary, cost = coordinator.total(HeldOutSums(model.posterior, calibrated))
    if row_count(summary) >= FEWEST_ROWS:
        run = figures(summary, MetricContext(model.schema.task, calibrated, 0.0, exact=False)) | model.record.remarks
        tell_figures(run, model.record.config, "held-out rows")
        held_out = card_figures(run, model.record.config, "held-out rows")
        model = replace(model, record=replace(model.record, held_out=held_out))
    return replace(model, calibrated=replace(calibrated, bytes=calibrated.bytes + cost.bytes_up + cost.bytes_down))


def card_figures(run: Mapping[str, Any], config: Mapping[str, Any], rows: str) -> dict[str, Any]:
    """Return the figures that a saved model keeps for its card, with the weaknesses that they show."""
    return {name: run[name] for name in _ON_THE_CARD if name in run} | {"weaknesses": weaknesses(run, config, rows)}


def tell_figures(run: Mapping[str, Any], config: Mapping[str, Any], rows: str) -> None:
    """Log the AUROC, the sensitivity and how often ok answers were wrong on those rows, and warn of weaknesses."""
    auroc = run["auroc"] is not None and f"The AUROC for the outcome is {run['auroc']:.3f} on the {rows}."
    for sentence in filter(None, (auroc, describe_sensitivity(run, config), describe_ok(run, rows))):
        log.info(sentence)
    for sentence in weaknesses(run, config, rows):
        warn(sentence)

"""Telling the user, at the end of `fit`, how the model did on the held-out rows."""

from dataclasses import replace

from feduq.errors import warn
from feduq.evaluation.metric_sums import figures, row_count
from feduq.evaluation.metrics.metric import MetricContext
from feduq.evaluation.weaknesses import describe_ok, weaknesses
from feduq.federation.coordinator import Coordinator
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.statistics.evaluation_sums import HeldOutSums

_FEWEST_ROWS = 20  # with fewer, the warning that they are too few says all


def check_on_held_out(model: TrainedModel, coordinator: Coordinator) -> TrainedModel:
    """Log how often ok answers were wrong, and warn of weaknesses. Return the model with the exchange's bytes."""
    calibrated = model.calibrated
    if calibrated.calibration is None:
        return model
    summary, cost = coordinator.total(HeldOutSums(model.posterior, calibrated))
    if row_count(summary) >= _FEWEST_ROWS:
        run = figures(summary, MetricContext(model.schema.task, calibrated, 0.0, exact=False))
        log.info(describe_ok(run, "held-out rows"))
        for sentence in weaknesses(run, model.record.config, "held-out rows"):
            warn(sentence)
    return replace(model, calibrated=replace(calibrated, bytes=calibrated.bytes + cost.bytes_up + cost.bytes_down))

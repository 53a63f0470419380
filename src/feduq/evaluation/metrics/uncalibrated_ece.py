"""The temperature, and the expected calibration error that the model would have without calibration."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.classification import confidence_gaps
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import ratio


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Undo the calibration, and sum the gaps between confidence and accuracy."""
    if context.calibrated.calibration is None or prediction.probabilities is None:
        return {}
    before = context.calibrated.scaling.undone(torch.from_numpy(prediction.probabilities))
    return {"rows": len(truth), "gaps": confidence_gaps(before.numpy(), truth)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    temperature = context.calibrated.scaling.temperature
    return {"temperature": temperature, "ece_uncalibrated": ratio(np.abs(sums["gaps"]).sum(), sums["rows"])}


UNCALIBRATED_ECE = Metric(_sums, _figures)

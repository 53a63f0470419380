"""The temperature, and the expected calibration error that the model would have without it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feduq.calibration.temperature import tempered
from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.classification import confidence_gaps
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import ratio


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Undo the temperature, and sum the gaps between confidence and accuracy."""
    if context.calibration is None or prediction.probabilities is None:
        return {}
    before = tempered(torch.from_numpy(prediction.probabilities), 1 / float(context.calibration.temperature))
    return {"rows": len(truth), "gaps": confidence_gaps(before.numpy(), truth)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    temperature = context.calibration and float(context.calibration.temperature)
    return {"temperature": temperature, "ece_uncalibrated": ratio(np.abs(sums["gaps"]).sum(), sums["rows"])}


UNCALIBRATED_ECE = Metric(_sums, _figures)

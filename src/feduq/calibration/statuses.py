"""What calibration leaves behind, and the decisions that follow from it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import label_scores
from feduq.calibration.temperature import logs
from feduq.data.rows import Array

STATUSES = ("ok", "ambiguous", "unfamiliar")


@dataclass(frozen=True)
class Calibration:
    temperature: Tensor  # a single number, as is `familiar`
    thresholds: Tensor  # on the conformal score: one for each class, or one for all
    familiar: Tensor  # the largest log-distance that is not unfamiliar

    def sets(self, probabilities: Tensor) -> Array:
        return (label_scores(probabilities) <= self.thresholds).numpy()

    @property
    def half_width(self) -> float:
        """Of an interval, in the row's standard deviations."""
        return float(self.thresholds.exp())

    def status(self, distance: Tensor, clear: Array) -> Array:
        strange = (logs(distance) > self.familiar).numpy()
        return np.array(STATUSES)[np.where(strange, 2, ~clear)]


def error_scores(mean: Tensor, std: Tensor, y: Tensor) -> Tensor:
    """The conformal score of regression, as a logarithm."""
    return logs((y - mean).abs() / std)


def is_clear(sets: Array, probabilities: Tensor) -> Array:
    """The set holds the predicted label and no other. A rare class's set can hold just a label that lost."""
    return (sets.sum(1) == 1) & (sets.argmax(1) == torch.argmax(probabilities, 1).numpy())

"""The results of calibration, and the status that they give an answer: ok, ambiguous or unfamiliar."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.temperature import logs
from feduq.data.rows import Array

STATUSES = ("ok", "ambiguous", "unfamiliar")


@dataclass(frozen=True)
class Calibration:
    """The temperature and the thresholds that were fitted on held-out rows."""

    temperature: Tensor  # a single number, as is `familiar`
    thresholds: Tensor  # on the conformal score: one for each class, or one for all
    familiar: Tensor  # the largest log-distance that is not unfamiliar

    def status(self, unfamiliar: Array, distance: Tensor, sets: Array | None, probabilities: Array | None) -> Array:
        """Return each row's status, [N]. `unfamiliar` marks the rows that are unfamiliar whatever their distance."""
        ambiguous = False if sets is None or probabilities is None else ~is_clear(sets, probabilities)
        return np.array(STATUSES)[np.where(unfamiliar | (logs(distance) > self.familiar).numpy(), 2, ambiguous)]


def is_clear(sets: Array, probabilities: Array) -> Array:
    """Return a mask [N] of the rows whose prediction set holds the predicted label and no other.

    A set of one label is not enough, since it can hold just a rare class that is not the most probable.
    """
    return (sets.sum(1) == 1) & (sets.argmax(1) == probabilities.argmax(1))


@dataclass(frozen=True)
class Calibrated:
    """All that calibration adds to a trained model, and the traffic that it took."""

    distance: Distance | None = None  # None in a private job, whose workers send no sums
    calibration: Calibration | None = None  # None where no rows are held out
    bytes: int = 0  # up and down

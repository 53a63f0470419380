"""Calibration under `epsilon`, from one Gaussian release on the held-out rows.

The release has three parts. One row moves each by a length of at most 1, and each gets its share of the budget.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import isotonic_regression
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.noisy_counts import Bins
from feduq.calibration.promises import Promises
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Calibrated, Calibration
from feduq.calibration.temperature import logs

SHARES = {"scores": 0.6, "strangeness": 0.2, "gaps": 0.2}  # of the squared ratio of signal to noise
SCORE_BINS = Bins(torch.linspace(3.7, -3.7, 127, dtype=torch.float64).sinh())
STRANGENESS_BINS = Bins(torch.linspace(3.0, -3.0, 127, dtype=torch.float64).sinh())
_LOG_TEMPERATURES = math.log(2) * torch.arange(-2, 6, dtype=torch.float64) / 2
_WITHIN_ONE_STD = 0.6827


@dataclass(frozen=True)
class PrivateSums:
    """The sums over held-out rows from which a private job is calibrated."""

    scores: Tensor  # [classes or 1, bins]: conformal scores, as `Bins.encode` gives them
    strangeness: Tensor  # [1, bins]: the logarithm of the score that `unfamiliar` rests on
    gaps: Tensor  # [temperatures]: confidence minus correctness, over the root of their number
    workers: int = 1  # each has added noise of its own


def confidence_gaps(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Sum each row's confidence minus its correctness at each temperature, scaled to a length of at most 1."""
    tempered = (logs(probabilities) / _LOG_TEMPERATURES.exp()[:, None, None]).softmax(-1)  # [temperatures, N, K]
    gaps = tempered.amax(-1) - (probabilities.argmax(-1) == targets).double()
    return gaps.nan_to_num(0).clamp(-1, 1).sum(1) / len(gaps) ** 0.5


def noise_of(part: str, multiplier: float, workers: int = 1) -> float:
    """Return the standard deviation of the noise on one part, in the sum over that many workers."""
    return multiplier * math.sqrt(workers / SHARES[part])


def from_private_sums(
    sums: PrivateSums, multiplier: float, promises: Promises, distance: Distance | None, classes: int
) -> Calibrated:
    """Return the calibration that the noisy sums give. `classes` is 0 in regression."""
    noise = {part: noise_of(part, multiplier, sums.workers) for part in SHARES}
    sets = [SCORE_BINS.threshold(own, noise["scores"], promises.coverage) for own in sums.scores]
    familiar = STRANGENESS_BINS.threshold(sums.strangeness[0], noise["strangeness"], 1 - promises.false_alarms, True)
    if classes:
        # The scores were taken without the temperature, so that the same rows can serve both.
        scaling, of_scores = Scaling(_temperature(sums.gaps, noise["gaps"])), Scaling()
    else:
        stretch = SCORE_BINS.threshold(sums.scores[0], 0, _WITHIN_ONE_STD, True)
        stretch = stretch if math.isfinite(sets[0] + stretch) else 0.0
        scaling = of_scores = Scaling(bias=(0.0, stretch))
        sets = [sets[0] - stretch]
    thresholds = torch.tensor([sets], dtype=torch.float64)
    calibration = Calibration(of_scores, thresholds, thresholds.new_tensor(familiar), flags_novel=(False, False))
    return Calibrated(distance, calibration, scaling=scaling)


def rows_for_a_threshold(promises: Promises, multiplier: float, workers: int) -> float:
    """Return the held-out rows that each threshold needs, so that the noise widens sets and intervals but little."""
    return SCORE_BINS.rows_needed(noise_of("scores", multiplier, workers), promises.coverage)


def private_share(needed: float, promises: Promises, rows: int, classes: int) -> float:
    """Return the share of the rows to hold out, between 0.05 and 0.25, where each threshold has `needed` rows.

    The classes' counts are secret, so the rarest is taken to have a tenth of the rows, or less with many classes.
    """
    return min(0.25, max(0.05, round(needed * (max(10, classes) if promises.by_class else 2) / rows, 2)))


def _temperature(gaps: Tensor, noise: float) -> float:
    """Return the temperature nearest to 1 at which confidence and accuracy differ by no more than the noise."""
    rising, log_temperatures = isotonic_regression(-gaps.numpy()).x, _LOG_TEMPERATURES.numpy()
    at_one = float(np.interp(0, log_temperatures, rising))
    if abs(at_one) <= noise:
        return 1.0
    return math.exp(np.interp(math.copysign(noise, at_one), rising, log_temperatures))

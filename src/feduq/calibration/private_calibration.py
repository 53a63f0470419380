"""Calibration under `epsilon`, from one Gaussian release on the held-out rows.

The release has three parts, and for a table four. One row moves each by a length of at most 1, and each gets its
share of the budget.

A threshold needs the number of scores above each edge. Noise on each bin would add up over those sums. So the counts
are first multiplied by the square root C of the summing matrix, and the noisy result by C again (Fichtenberger et al.
2023). The noise then grows only with the logarithm of the number of bins.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Protocol

import numpy as np
import scipy
import torch
from torch import Tensor

from feduq.calibration.default_cap import FEWEST_ANSWERS, MARGIN
from feduq.calibration.detector import Detector
from feduq.calibration.promises import Promises
from feduq.calibration.scaling import Scaling, double, logs
from feduq.calibration.statuses import Calibrated, Thresholds
from feduq.data.labels import Label

_MARGIN = 1.0  # standard deviations of the noise, by which a threshold errs on the safe side


@dataclass(frozen=True, eq=False)
class Bins:
    """Bins for scores that are logarithms, from the highest down. The first holds all above the highest edge."""

    edges: Tensor  # falling

    @cached_property
    def root(self) -> Tensor:
        """The lower triangular matrix whose square sums the counts from the first bin on."""
        steps = np.arange(1, len(self.edges) + 1)
        return torch.from_numpy(np.tril(scipy.linalg.toeplitz(np.cumprod([1, *(1 - 0.5 / steps)]))))

    @cached_property
    def sensitivity(self) -> float:
        """The length of the longest column of `root`."""
        return float(self.root[:, 0].norm())

    def encode(self, scores: Tensor, group: Tensor | int = 0, groups: int = 1) -> Tensor:
        """Count the scores [N] of each group, as [groups, bins]. One more score moves that by a length of at most 1."""
        bins = len(self.root)
        places = torch.searchsorted(-self.edges, -scores.nan_to_num(math.inf).contiguous(), right=True) + group * bins
        return places.bincount(minlength=groups * bins).view(groups, bins).double() @ self.root.T / self.sensitivity

    def threshold(self, encoded: Tensor, noise: float, level: float, interpolate: bool = False) -> float:
        """Return a score that the share `level` of new scores stays below, or infinity if the counts do not show one.

        `encoded` [bins] has Gaussian noise of the standard deviation `noise`. Without noise, this is the upper edge of
        the bin that holds the conformal quantile. `interpolate` gives a place within that bin, if it holds few.
        """
        sums = self.sensitivity * self.root
        above, rows = (sums @ encoded)[:-1], float(sums[-1] @ encoded)
        spread = noise * (sums[:-1] - (1 - level) * sums[-1]).norm(dim=1)
        above = scipy.optimize.isotonic_regression((above + _MARGIN * spread).numpy()).x
        allowed = (1 - level) * (rows + 1) - 1 + 1e-9
        if above[0] > allowed:
            return math.inf
        at = int(np.searchsorted(above, allowed, "right")) - 1
        if not interpolate or above[at : at + 2][-1] > 2 * allowed:  # the scores of a full bin may all be equal
            return float(self.edges[at])
        return float(np.interp(allowed, above[at : at + 2], self.edges[at : at + 2].numpy()))

    def rows_needed(self, noise: float, level: float) -> float:
        """Return the number of scores with which the margin for that noise takes a third of 1 − `level`."""
        return (3 * _MARGIN * noise * self.sensitivity**2 + 1) / (1 - level)


SHARES = {"scores": 0.6, "strangeness": 0.2, "gaps": 0.2}  # of the squared ratio of signal to noise
SCORE_BINS = Bins(torch.linspace(3.7, -3.7, 127, dtype=torch.float64).sinh())
STRANGENESS_BINS = Bins(torch.linspace(3.0, -3.0, 127, dtype=torch.float64).sinh())
_LOG_TEMPERATURES = math.log(2) * torch.arange(-2, 6, dtype=torch.float64) / 2
_WITHIN_ONE_STD = 0.6827
_OF_NOVEL = 0.3  # of the share of strangeness, for the counts of a table's rows that are unfamiliar by one cell


@dataclass(frozen=True)
class PrivateSums:
    """The sums over held-out rows from which a private job is calibrated."""

    scores: Tensor  # [classes or 1, bins]: conformal scores, as `Bins.encode` gives them
    strangeness: Tensor  # [1, bins]: the logarithm of the score that `unfamiliar` rests on
    gaps: Tensor  # [temperatures]: confidence minus correctness, over the root of their number
    workers: int = 1  # each has added noise of its own
    novel: Tensor = field(default_factory=lambda: double([]))  # the `novel_counts`, or none if no column is judged

    @property
    def parts(self) -> dict[str, Tensor]:
        """The sums that get noise, by their names."""
        return {part: getattr(self, part) for part in (*SHARES, "novel")}


def novel_counts(novel: Tensor) -> Tensor:
    """Count the rows with a category or a number outside the schema, and the other rows with a gap: [2]."""
    outside = novel[:, 1:].any(1)
    return torch.stack([outside, novel[:, 0] & ~outside]).sum(1).double()


def confidence_gaps(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Sum each row's confidence minus its correctness at each temperature, scaled to a length of at most 1."""
    tempered = (logs(probabilities) / _LOG_TEMPERATURES.exp()[:, None, None]).softmax(-1)  # [temperatures, N, K]
    gaps = tempered.amax(-1) - (probabilities.argmax(-1) == targets).double()
    return gaps.nan_to_num(0).clamp(-1, 1).sum(1) / len(gaps) ** 0.5


def noise_of(part: str, multiplier: float, workers: int = 1, with_novel: bool = False) -> float:
    """Return the standard deviation of the noise on one part, in the sum over that many workers."""
    both = SHARES["strangeness"]
    shares = SHARES | {"novel": both * _OF_NOVEL, "strangeness": both * (1 - _OF_NOVEL * with_novel)}
    return multiplier * math.sqrt(workers / shares[part])


class Scalable(Protocol):
    """What a private calibration asks of a task."""

    @property
    def classes(self) -> Sequence[Label]: ...

    @property
    def scaling_fit(self) -> str | None: ...


def noisy_cap(encoded: Tensor, noise: float, limit: float) -> Tensor:
    """Return the log-odds that ok answers need, from the encoded conformal scores [classes or 1, bins].

    A right answer with log-odds of t > 0 has the score −t, and a wrong one a score of at least t. With two classes it
    is just t, and each class has its own cap. With more, the wrong answers are overcounted, and all classes share one.
    """
    sums, middle = SCORE_BINS.sensitivity * SCORE_BINS.root, len(SCORE_BINS.edges) // 2
    # These map the encoded scores to the answers at each edge, from the surest down to even odds.
    wrong, right = sums[: middle + 1], sums[-1] - sums[middle:-1].flip(0)
    if len(encoded) == 2:
        errors, hits = encoded.flip(0) @ wrong.T, encoded @ right.T
        spread = noise * torch.cat([(1 - limit) * wrong, limit * right], 1).norm(dim=1)
    else:
        errors, hits = encoded.sum(0, keepdim=True) @ wrong.T, encoded.sum(0, keepdim=True) @ right.T
        spread = noise * len(encoded) ** 0.5 * ((1 - limit) * wrong - limit * right).norm(dim=1)
    errors = torch.from_numpy(np.stack([scipy.optimize.isotonic_regression(own).x for own in errors.numpy()])).clamp(
        min=0
    )
    # At even odds, every row has been counted as right or as wrong, so no answer needs any confidence.
    return _lowest(torch.cat([SCORE_BINS.edges[:middle], double([-math.inf])]), errors, hits, spread, limit)


def fitted_noisy_cap(encoded: Tensor, noise: float, limit: float, temperature: float, doubt: float) -> Tensor:
    """Return the same for all classes together, [1], with the wrong answers that the calibrated confidence implies.

    Each right answer with log-odds of t stands for exp(−t / temperature) wrong ones. The temperature may be off by
    `doubt` wrong answers in all.
    """
    sums, middle = SCORE_BINS.sensitivity * SCORE_BINS.root, len(SCORE_BINS.edges) // 2
    right, edges = sums[-1] - sums[middle:-1].flip(0), SCORE_BINS.edges[: middle + 1]
    wrong = (right.diff(dim=0, prepend=0 * right[:1]) * (-edges / temperature).exp()[:, None]).cumsum(0)
    errors, hits = (wrong @ encoded.sum(0)).clamp(min=0) + doubt, right @ encoded.sum(0)
    spread = noise * len(encoded) ** 0.5 * ((1 - limit) * wrong - limit * right).norm(dim=1)
    return _lowest(edges, errors[None], hits[None], spread, limit)


def _lowest(edges: Tensor, errors: Tensor, hits: Tensor, spread: Tensor, limit: float) -> Tensor:
    """Return the lowest edge at which the errors [groups, edges] keep the limit, with margins for noise and chance."""
    answers = (errors + hits).clamp(min=0)
    margin = ((_MARGIN * spread) ** 2 + MARGIN**2 * limit * (1 - limit) * answers).sqrt()
    return torch.where((errors + margin <= limit * answers) & (answers >= FEWEST_ANSWERS), edges, math.inf).amin(1)


def from_private_sums(
    sums: PrivateSums, multiplier: float, promises: Promises, detector: Detector | None, task: Scalable
) -> Calibrated:
    """Return the calibration that the noisy sums give."""
    noise = {part: noise_of(part, multiplier, sums.workers, len(sums.novel) > 0) for part in sums.parts}
    sets = [SCORE_BINS.threshold(own, noise["scores"], promises.coverage) for own in sums.scores]
    familiar, flags = _alarm_threshold(sums, noise, promises.false_alarms)
    scaling, of_scores, cap = Scaling(), Scaling(), None
    if task.scaling_fit == "logistic":  # the scores were taken without it, so that the same rows can serve both
        scaling = Scaling(_temperature(sums.gaps, noise["gaps"]))
        counts = sums.scores, noise["scores"], 1 - promises.coverage
        cap = noisy_cap(*counts).expand(len(task.classes))
        # The fit needs a temperature that has closed the gap, which the highest of the grid may not have.
        if len(task.classes) > 2 and sums.gaps[-1] <= noise["gaps"]:
            cap = cap.minimum(fitted_noisy_cap(*counts, scaling.temperature, noise["gaps"] * len(sums.gaps) ** 0.5))
        cap = cap / scaling.temperature
    elif task.scaling_fit == "stretch":
        stretch = SCORE_BINS.threshold(sums.scores[0], 0, _WITHIN_ONE_STD, True)
        stretch = stretch if math.isfinite(sets[0] + stretch) else 0.0
        scaling = of_scores = Scaling(bias=(0.0, stretch))
        sets = [sets[0] - stretch]
    thresholds = torch.tensor([sets], dtype=torch.float64)
    calibration = Thresholds(of_scores, thresholds, thresholds.new_tensor(familiar), flags_novel=flags, default_cap=cap)
    return Calibrated(detector, calibration, scaling=scaling)


def _alarm_threshold(sums: PrivateSums, noise: dict[str, float], false_alarms: float) -> tuple[float, tuple[bool, ...]]:
    """Return the largest familiar strangeness, and whether a gap, a category and a number raise an alarm.

    Such alarms may take half of `false_alarms`, unless the noise could hide that they take all. Gaps are served last.
    """
    rows = max(1.0, float(STRANGENESS_BINS.sensitivity * STRANGENESS_BINS.root[-1] @ sums.strangeness[0]))
    choices = {}
    for kinds in range(len(sums.novel), -1, -1):
        share, doubt = max(0.0, float(sums.novel[:kinds].sum())) / rows, _MARGIN * noise["novel"] * kinds**0.5 / rows
        if share <= false_alarms / 2 and share + doubt <= false_alarms:
            level, flags = 1 - false_alarms + share, (kinds > 1, kinds > 0, kinds > 0)
            choices[flags] = STRANGENESS_BINS.threshold(sums.strangeness[0], noise["strangeness"], level, True)
    flags = min(choices, key=lambda own: math.isinf(choices[own]))
    return choices[flags], flags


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
    rising, log_temperatures = scipy.optimize.isotonic_regression(-gaps.numpy()).x, _LOG_TEMPERATURES.numpy()
    at_one = float(np.interp(0, log_temperatures, rising))
    if abs(at_one) <= noise:
        return 1.0
    return math.exp(np.interp(math.copysign(noise, at_one), rising, log_temperatures))

"""The results of calibration, and the status that they give an answer: ok, ambiguous or unfamiliar."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from feduq.calibration.conformal import label_scores
from feduq.calibration.detector import Detector
from feduq.calibration.mahalanobis import Distance
from feduq.calibration.scaling import Scaling, logs
from feduq.calibration.subgroups import Subgrouping
from feduq.data.rows import Array, Index

STATUSES = ("ok", "ambiguous", "unfamiliar")
_LARGEST_LOG = 80.0  # that float32 holds


@dataclass(frozen=True)
class Thresholds:
    """The thresholds that were set on held-out rows, from which sets, intervals and statuses follow."""

    scaling: Scaling  # of the answers that conformal scores are taken on
    thresholds: Tensor  # on the conformal score: [subgroups, classes], with one row or column where all share theirs
    familiar: Tensor  # the logarithm of the largest `ood_score` that is not unfamiliar
    subgroups: tuple[Subgrouping, ...] = ()
    # Whether a gap, a category and a number unlike any in training make a row unfamiliar. One that it lacks does not.
    flags_novel: tuple[bool, ...] = (True, True)
    least_log_odds: Tensor | None = None  # [classes] that an ok answer needs, under `max_error`
    default_cap: Tensor | None = None  # the same without `max_error`, where the set must be just the label as well

    def thresholds_of(self, subgroups: Tensor) -> Tensor:
        """Return each row's thresholds, [N, classes or 1]: the most cautious of those of its subgroups [N, columns]."""
        return self.thresholds[subgroups].amax(1)

    def is_unfamiliar(self, novel: Array | Tensor, strangeness: Array | Tensor) -> Tensor:
        """Return a mask [N] of the unfamiliar rows. `novel` [N, 3] marks unseen gaps, categories and numbers."""
        unfamiliar = ~(logs(torch.as_tensor(strangeness)) <= self.familiar)  # NaN is not near
        for kind in compress(range(3), self.flags_novel):
            unfamiliar = unfamiliar | torch.as_tensor(novel)[:, kind]
        return unfamiliar

    def judged(self, novel: Tensor, unreadable: Tensor, strangeness: Tensor) -> tuple[Tensor, Tensor]:
        """Return a mask [N] of the unfamiliar rows, and a score that is higher for each of them than for any other."""
        by_cells = self.is_unfamiliar(novel, torch.zeros_like(strangeness)) | unreadable
        threshold = self.familiar.clamp(-_LARGEST_LOG, _LARGEST_LOG).exp()
        return self.is_unfamiliar(novel, strangeness) | unreadable, strangeness + by_cells * 2 * threshold

    def is_clear(self, sets: Tensor, probabilities: Tensor, labels: Tensor) -> Tensor:
        """Return a mask [N] of the answers that are ok if their row is familiar. `labels` are their classes.

        A set of one label is not enough, since it can hold just a rare class that is not the prediction.
        """
        if self.least_log_odds is not None:
            return log_odds(probabilities, labels) >= self.least_log_odds[labels]
        alone = (sets.sum(1) == 1) & sets.gather(1, labels[:, None])[:, 0]
        if self.default_cap is None:
            return alone
        return alone & (log_odds(probabilities, labels) >= self.default_cap[labels])

    @property
    def never_ok(self) -> list[int]:
        """The classes whose answers cannot be sure enough."""
        needed = self.default_cap if self.least_log_odds is None else self.least_log_odds
        return [] if needed is None else needed.isposinf().nonzero()[:, 0].tolist()


def log_odds(probabilities: Array | Tensor, labels: Index | Tensor) -> Tensor:
    """Return the log-odds of one class in each row, [N]."""
    return -label_scores(torch.as_tensor(probabilities)).gather(1, torch.as_tensor(labels)[:, None])[:, 0]


@dataclass(frozen=True)
class Calibrated:
    """All that calibration adds to a trained model, and the traffic that it took."""

    detector: Detector | None = None  # None in a private job, unless the schema declares a table
    calibration: Thresholds | None = None  # None where no rows are held out
    bytes: int = 0  # up and down
    scaling: Scaling = Scaling()  # noqa: RUF009  # of the answers that are given out
    decision: tuple[float, ...] = ()  # added to the calibrated logits to choose the label; empty for the likeliest

    def of_fold(self, number: int) -> "Calibrated":
        """Return the calibration under which that member judges the rows of its fold."""
        return replace(self, detector=self.detector and self.detector.of_fold(number))

    @property
    def distance(self) -> Distance | None:
        """The first member's distance."""
        return self.detector.distances[0] if self.detector else None

    @property
    def subgroups(self) -> tuple[Subgrouping, ...]:
        return self.calibration.subgroups if self.calibration else ()


UNCALIBRATED = Calibrated()


def with_true_risks(detector: Detector | None, class_weights: Sequence[float] | None) -> Calibrated:
    """Return the calibration that needs no rows: it takes the class weights of training out of the probabilities.

    A weighted loss multiplies each class's odds by its weight. The labels keep the weights.
    """
    decision = tuple(map(math.log, class_weights or ()))
    return Calibrated(detector, scaling=Scaling(bias=tuple(-value for value in decision)), decision=decision)

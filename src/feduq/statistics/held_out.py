"""Sums over a model's answers on the held-out rows, from which it is calibrated."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Self, get_type_hints

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram
from feduq.calibration.detector import log_parts
from feduq.calibration.promises import CONFIDENCES, Histograms, Promises
from feduq.calibration.scaling import SLOPES, LogLoss, Scaling, log_loss
from feduq.calibration.statuses import Calibrated
from feduq.calibration.subgroups import Subgrouping, memberships
from feduq.calibration.unit_weights import in_steps, independent_rows
from feduq.data.holdout import HELD_OUT, SCALING, THRESHOLDS, TRAINING, RowSet
from feduq.data.rows import Index
from feduq.federation.queries import Reply, Statistic, WorkerData, add
from feduq.inference.batch_prediction import no_outputs, output_batches
from feduq.inference.local_calibration import RowsAtHand
from feduq.inference.model_outputs import ModelOutputs
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.seeds import derive
from feduq.statistics.moments import shareable_labels
from feduq.tasks.prediction import present
from feduq.tasks.task import Task


@dataclass(frozen=True)
class UnseenStatistic(Statistic[Reply]):
    """A sum over rows that a posterior never saw. For held-out rows and folds, each member takes all of its own."""

    posterior: Posterior

    @abstractmethod
    def of_rows(self, worker: WorkerData) -> Reply:
        """Return the sum over the worker's `places`, as the whole posterior answers them."""

    def reply_type(self) -> Any:
        return get_type_hints(self.of_rows)["return"]

    def of_fold(self, number: int) -> Self:
        return replace(self, posterior=self.posterior.folds[number])

    def compute(self, worker: WorkerData) -> Reply:
        if not (self.posterior.cross and isinstance(self.row_set, RowSet)):
            return self.of_rows(worker)
        folds = list(enumerate(worker.folds(len(self.posterior.folds))))
        folds = [(number, own) for number, own in folds if len(own.all_places)] or folds[:1]
        return reduce(add, (self.of_fold(number).of_rows(own) for number, own in folds))


@dataclass(frozen=True)
class HeldOutLoss(UnseenStatistic[Tensor]):
    """Sums the loss by which training stops early, for each member: [M]. Members with folds share one sum."""

    row_set, pooled = SCALING, True

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(1 if self.posterior.cross else len(self.posterior), dtype=torch.float64)

    def of_rows(self, worker: WorkerData) -> Tensor:
        sampler = worker.sampler(self.posterior)
        task, total = sampler.network.schema.task, self.zero(sampler.network)
        for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once):
            total += torch.stack([task.held_out_loss(own, y).cpu().double().sum() for own in sampler(x)])
        return total


@dataclass(frozen=True)
class CalibratedStatistic(UnseenStatistic[Reply]):
    """A statistic of a posterior's outputs under a calibration, which may still lack its thresholds."""

    calibrated: Calibrated

    def of_fold(self, number: int) -> Self:
        return replace(super().of_fold(number), calibrated=self.calibrated.of_fold(number))

    @property
    def subgroups(self) -> Sequence[Subgrouping]:
        return self.calibrated.subgroups

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.column for own in self.subgroups]

    def no_outputs(self, network: Network) -> ModelOutputs:
        """Return the outputs for no rows."""
        return no_outputs(Sampler(network, self.posterior), self.calibrated.detector, self.subgroups)

    def batches(self, worker: WorkerData) -> Iterator[tuple[ModelOutputs, Tensor]]:
        """Yield the outputs and the targets of the rows that the statistic stands for, in at least one batch."""
        targets, sampler = (
            worker.get_network().schema.task.encode(shareable_labels(worker)),
            worker.sampler(self.posterior),
        )
        inputs = (x for x, _ in worker.get_encoded().batches(worker.places, sampler.rows_at_once))
        for _, outputs in output_batches(
            sampler, self.calibrated.detector, self.subgroups, worker.chosen_rows, inputs=inputs
        ):
            yield outputs, targets[: len(outputs.novel)]
            targets = targets[len(outputs.novel) :]


_FARTHEST = 6.0  # predicted standard deviations, so that a mistyped target counts for little


@dataclass(frozen=True)
class ErrorSums:
    """A number of rows, and the sum of their squared errors in units of the predicted variance."""

    rows: int
    squares: Tensor

    def __post_init__(self) -> None:
        """Raise ValueError for a sum that no rows can have, so that a site's reply is rejected."""
        if not ((self.squares >= 0) & (self.squares <= _FARTHEST**2 * self.rows)).all():
            raise ValueError("a sum of squared errors is out of range")


@dataclass(frozen=True)
class StandardisedErrors(UnseenStatistic[ErrorSums]):
    """Sums the squared standardised errors of the held-out rows."""

    row_set = SCALING

    def zero(self, network: Network) -> ErrorSums:
        return ErrorSums(0, torch.zeros((), dtype=torch.float64))

    def of_rows(self, worker: WorkerData) -> ErrorSums:
        sampler = worker.sampler(self.posterior)
        network, sums = sampler.network, self.zero(sampler.network)
        for x, y in worker.get_encoded().batches(worker.places, sampler.rows_at_once):
            errors = network.schema.task.conformal_scores(network.link(sampler(x)), y.cpu(), Scaling()).exp()
            sums = add(sums, ErrorSums(len(y), errors.nan_to_num(_FARTHEST).clamp(max=_FARTHEST).square().sum()))
        return sums


@dataclass(frozen=True)
class LogLossDerivatives(UnseenStatistic[LogLoss]):
    """Sums the loss of all held-out rows under a scaling times each of the slopes, for a step of Newton's method."""

    row_set = HELD_OUT

    scaling: Scaling
    slopes: tuple[float, ...] = (1.0,)
    biases: bool = True  # with the derivatives in a bias for each class

    def __post_init__(self) -> None:
        """Raise ValueError for slopes that no job asks for, so that a site rejects a request with them."""
        if self.slopes not in ((1.0,), SLOPES):
            raise ValueError("the slopes are not those of the grid")

    def zero(self, network: Network) -> LogLoss:
        task = network.schema.task
        return self._of(task, torch.zeros(1, 0, task.outputs).double(), task.encode(np.zeros(0)))

    def of_rows(self, worker: WorkerData) -> LogLoss:
        if not len(worker.places):
            return self.zero(worker.get_network())
        sampler = worker.sampler(self.posterior)
        batches = worker.get_encoded().batches(worker.places, sampler.rows_at_once)
        task = sampler.network.schema.task
        total = reduce(add, (self._of(task, sampler.network.link(sampler(x)), y) for x, y in batches))
        return replace(total, independent=independent_rows(worker.units(worker.places), len(worker.places)))

    def _of(self, task: Task, samples: Tensor, y: Tensor) -> LogLoss:
        logits = self.scaling.logits(task.class_probabilities(samples))
        return log_loss(logits, task.class_of(y), task.weights_of(y), self.slopes, self.biases)


@dataclass(frozen=True)
class SlopeDerivatives(LogLossDerivatives):
    """The same over the held-out rows that set no threshold, which alone may choose how the scores are scaled."""

    row_set = SCALING


@dataclass(frozen=True)
class PartHistograms(CalibratedStatistic[Histogram]):
    """Counts the logarithms of each part of `ood_score`, by which the parts are scaled, in a group each."""

    row_set = SCALING

    def zero(self, network: Network) -> Histogram:
        return self._of(network, self.no_outputs(network))

    def of_rows(self, worker: WorkerData) -> Histogram:
        return reduce(add, (self._of(worker.get_network(), outputs) for outputs, _ in self.batches(worker)))

    def _of(self, network: Network, outputs: ModelOutputs) -> Histogram:
        spread = network.schema.task.spread(torch.from_numpy(outputs.samples))
        parts = log_parts(torch.from_numpy(present(outputs.distances)), spread)
        return Histogram.of(parts.flatten(), torch.arange(parts.shape[1]).repeat(len(parts)), parts.shape[1])


@dataclass(frozen=True)
class TrainingPartHistograms(PartHistograms):
    """The same over the training rows, for a job that holds out too few."""

    row_set = TRAINING


@dataclass(frozen=True)
class ScoreHistograms(CalibratedStatistic[Histograms]):
    """Counts the conformal scores under `scaling`, the log-distances and the confidences of the threshold rows."""

    row_set = THRESHOLDS

    scaling: Scaling
    promises: Promises

    @property
    def subgroups(self) -> Sequence[Subgrouping]:
        return self.promises.subgroups

    def zero(self, network: Network) -> Histograms:
        return self._of(network, self.no_outputs(network), network.schema.task.encode(np.zeros(0)))

    def of_rows(self, worker: WorkerData) -> Histograms:
        parts, targets = zip(*self.batches(worker), strict=True)  # a row's weight depends on the other rows of its unit
        outputs = ModelOutputs.join(parts)
        hidden = np.isin(outputs.subgroups, self._too_small(worker))
        outputs = replace(outputs, subgroups=np.where(hidden, -1, outputs.subgroups))
        withheld = len(worker.all_places) - len(worker.places) + int(hidden.any(1).sum())
        found = self._of(worker.get_network(), outputs, torch.cat(targets), worker.units(worker.places))
        if worker.get_encoded().holdout.has_companions(worker.name):
            found = _in_steps(found)
        return replace(found, withheld=withheld)

    def _too_small(self, worker: WorkerData) -> list[int]:
        """Return the subgroups that have too few of a site's rows. A score in one would all but name its row."""
        if not self.subgroups or worker.min_rows == 1:
            return []
        counts = np.bincount(memberships(self.subgroups, worker.rows.x).ravel()).tolist()
        return [number for number, rows in enumerate(counts) if not worker.may_share(rows, "the scores of subgroups")]

    def _of(self, network: Network, outputs: ModelOutputs, targets: Tensor, units: Index | None = None) -> Histograms:
        return RowsAtHand(network.schema.task, outputs, targets, units).histograms(
            self.calibrated, self.scaling, self.promises
        )


def _in_steps(found: Histograms) -> Histograms:
    """Return a site's histograms with weights that do not tell it from the others in a masked sum."""
    chance = derive("steps", *found.scores.filled[0].tolist()) / 2**63  # which only these scores give

    def stepped(own: Histogram) -> Histogram:
        bins, weights = own.filled
        weights = in_steps(weights, chance)
        return replace(own, filled=torch.stack([bins, weights])[:, weights > 0])

    scores, distances, positives = map(stepped, (found.scores, found.distances, found.positives))
    return Histograms(scores, distances, positives, in_steps(found.confidences, chance))


@dataclass(frozen=True)
class LatestScores(ScoreHistograms):
    """Counts the same of the first fold alone, which by time is the latest stretch."""

    def compute(self, worker: WorkerData) -> Histograms:
        if self.posterior.cross:
            latest = worker.folds(len(self.posterior.folds))[0]
            if worker.may_share(len(latest.all_places), "the scores of its latest rows"):
                return self.of_fold(0).of_rows(latest)
        return self.zero(worker.get_network())


@dataclass(frozen=True)
class AnswerCounts(CalibratedStatistic[Tensor]):
    """Counts the familiar answers that reach each confidence, and the wrong ones: [2, classes, thresholds]."""

    row_set = THRESHOLDS

    max_error: float

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(2, network.schema.task.conformal_groups, CONFIDENCES, dtype=torch.int64)

    def of_rows(self, worker: WorkerData) -> Tensor:
        task = worker.get_network().schema.task
        parts = (RowsAtHand(task, *own) for own in self.batches(worker))
        return reduce(add, (part.answer_counts(self.calibrated, self.max_error) for part in parts))

"""The sums that calibration takes of a model's outputs, and calibration on rows that are all at hand."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram, label_scores
from feduq.calibration.default_cap import confidence_counts
from feduq.calibration.promises import KIND_BITS, KINDS, Histograms, Promises, count_answers, keep_promises
from feduq.calibration.scaling import Scaling, logs
from feduq.calibration.statuses import Calibrated
from feduq.calibration.unit_weights import independent_rows, row_weights
from feduq.data.holdout import HELD_OUT, SCALING, THRESHOLDS
from feduq.data.rows import Array, Index
from feduq.inference.model_outputs import ModelOutputs
from feduq.tasks.task import Task


@dataclass(frozen=True)
class RowsAtHand:
    """A model's outputs for some labelled rows, with their encoded targets."""

    task: Task
    outputs: ModelOutputs
    targets: Tensor
    units: Index | None = None  # [N] numbers their groups or workers, where the rows of one are not independent

    def histograms(self, calibrated: Calibrated, scaling: Scaling, promises: Promises) -> Histograms:
        """Count the rows' conformal scores under `scaling`, their log-distances, confidences and risks.

        A row's score counts once for each column of the subgroups, unless its subgroup there is given as -1.
        """
        task, outputs, targets = self.task, self.outputs, self.targets
        samples, (subgroups, classes) = torch.from_numpy(outputs.samples), promises.shape(task.conformal_groups)
        true, known = task.class_of(targets), task.weights_of(targets) > 0
        groups = torch.from_numpy(outputs.subgroups) * classes + true[:, None] * promises.by_class
        scores = task.conformal_scores(samples, targets, scaling)[:, None].expand(groups.shape)
        weights, counted = torch.stack([self._weights(own) for own in groups.T], 1), (groups >= 0) & known[:, None]
        positives = Histogram.of(torch.zeros(0), weights=torch.zeros(0, dtype=torch.int64))
        if promises.sensitivity:
            risks, own = (
                task.conformal_scores(samples, targets, calibrated.scaling),
                known & (true == promises.positive),
            )
            positives = Histogram.of(risks[own], weights=self._weights(true)[own])
        strangeness = logs(outputs.strangeness(task, calibrated.detector))
        kinds = torch.from_numpy(outputs.novel @ KIND_BITS)
        capped = "max_error" in task.decisions and not promises.max_error
        return Histograms(
            Histogram.of(scores[counted], groups[counted], subgroups * classes, weights[counted]),
            Histogram.of(strangeness, kinds, len(KINDS), row_weights(self.units, torch.zeros_like(kinds))),
            positives,
            self._confidences(calibrated.scaling) if capped else torch.zeros(0, dtype=torch.int64),
        )

    def _weights(self, cells: Tensor) -> Tensor:
        """Return the `row_weights`, times what the task lets each row count for."""
        return (row_weights(self.units, cells) * self.task.weights_of(self.targets)).ceil().long()

    def _confidences(self, scaling: Scaling) -> Tensor:
        """Count the likeliest classes. A decision that favours another class gives it too little confidence for ok."""
        task, samples = self.task, torch.from_numpy(self.outputs.samples)
        odds, said = (-label_scores(scaling.logits(task.class_probabilities(samples)).softmax(1))).max(1)
        wrong = said != task.class_of(self.targets)
        return confidence_counts(odds, said, wrong, self._weights(said), len(task.classes))

    def answer_counts(self, calibrated: Calibrated, max_error: float) -> Tensor:
        """Count the familiar rows' answers, and the wrong ones, by predicted class and confidence."""
        task, prediction = self.task, self.outputs.answers(self.task, calibrated)
        familiar = prediction.status != "unfamiliar"
        said, odds = torch.from_numpy(task.predicted_classes(prediction)), -torch.from_numpy(task.doubt(prediction))
        wrong, weights = said != task.class_of(self.targets), task.weights_of(self.targets) * torch.tensor(familiar)
        return count_answers(odds, said, wrong, task.conformal_groups, max_error, weights)


def calibrate_locally(
    task: Task,
    outputs: ModelOutputs,
    targets: Tensor,
    lots: Array,
    before: Calibrated,
    promises: Promises,
    grouped: bool,
) -> tuple[Calibrated, Histograms]:
    """Return the calibration for rows like these, and the histograms that its thresholds were set from.

    If they are `grouped`, the rows that share a lot are one unit.
    """
    fitting, setting = uses(task, lots)
    units = np.unique(lots, return_inverse=True)[1] if grouped else np.arange(len(lots))
    weight = independent_rows(units[fitting], fitting.sum()) / max(1, fitting.sum())
    scaling = task.recalibrate(torch.from_numpy(outputs.samples[:, fitting]), targets[fitting], before.scaling, weight)
    of_scores = (before.calibration or before).scaling if task.keeps_scores else scaling
    rows = RowsAtHand(task, outputs[setting], targets[setting], units[setting])
    return keep_promises(rows, replace(before, scaling=scaling), of_scores, promises)


def uses(task: Task, lots: Array) -> tuple[Any, Any]:
    """Return the masks of the rows that fit the scaling, and of those that set the thresholds."""
    parts = (HELD_OUT, HELD_OUT) if task.keeps_scores else (SCALING, THRESHOLDS)
    return parts[0].holds(lots, (0, 1)), parts[1].holds(lots, (0, 1))

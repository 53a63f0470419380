"""The sums that calibration takes of a model's outputs, and calibration on rows that are all at hand."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram, label_scores
from feduq.calibration.default_cap import confidence_counts
from feduq.calibration.promises import Histograms, Promises, count_answers, keep_promises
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
        groups = torch.from_numpy(outputs.subgroups) * classes + task.class_of(targets)[:, None] * promises.by_class
        scores = task.conformal_scores(samples, targets, scaling)[:, None].expand(groups.shape)
        weights, counted = torch.stack([row_weights(self.units, own) for own in groups.T], 1), groups >= 0
        positives = Histogram.of(torch.zeros(0), weights=torch.zeros(0, dtype=torch.int64))
        if promises.sensitivity:
            risks, own = task.conformal_scores(samples, targets, calibrated.scaling), targets == promises.positive
            positives = Histogram.of(risks[own], weights=row_weights(self.units, targets)[own])
        strangeness = logs(outputs.strangeness(task, calibrated.detector))
        kinds = torch.from_numpy(outputs.novel @ [1, 2])
        capped = "max_error" in task.decisions and not promises.max_error
        return Histograms(
            Histogram.of(scores[counted], groups[counted], subgroups * classes, weights[counted]),
            Histogram.of(strangeness, kinds, 4, row_weights(self.units, torch.zeros_like(kinds))),
            positives,
            self._confidences(calibrated.scaling) if capped else torch.zeros(0, dtype=torch.int64),
        )

    def _confidences(self, scaling: Scaling) -> Tensor:
        """Count the likeliest classes. A decision that favours another class gives it too little confidence for ok."""
        odds = -label_scores(scaling.logits(torch.from_numpy(self.outputs.samples).mean(0)).softmax(1))
        odds, said = odds.max(1)
        return confidence_counts(
            odds, said, said != self.targets, row_weights(self.units, said), len(self.task.classes)
        )

    def answer_counts(self, calibrated: Calibrated, max_error: float) -> Tensor:
        """Count the familiar rows' answers, and the wrong ones, by predicted class and confidence."""
        task, prediction = self.task, self.outputs.answers(self.task, calibrated)
        familiar = prediction.status != "unfamiliar"
        said, odds = torch.from_numpy(task.predicted_classes(prediction)), -torch.from_numpy(task.doubt(prediction))
        wrong = said != self.targets
        return count_answers(odds[familiar], said[familiar], wrong[familiar], task.conformal_groups, max_error)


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

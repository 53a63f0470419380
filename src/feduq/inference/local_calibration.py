"""The sums that calibration takes of a model's outputs, and calibration on rows that are all at hand."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram
from feduq.calibration.promises import Histograms, Promises, cap_errors, count_answers, set_thresholds
from feduq.calibration.scaling import Scaling, logs
from feduq.calibration.statuses import Calibrated, log_odds
from feduq.data.holdout import THRESHOLD_SHARE
from feduq.data.rows import Array
from feduq.inference.model_outputs import ModelOutputs
from feduq.tasks.prediction import present
from feduq.tasks.task import Task


def score_histograms(
    task: Task, outputs: ModelOutputs, targets: Tensor, calibrated: Calibrated, scaling: Scaling, promises: Promises
) -> Histograms:
    """Count the rows' conformal scores under `scaling`, their log-distances and, for `sensitivity`, their risks.

    A row's score counts once for each column of the subgroups, unless its subgroup there is given as -1.
    """
    samples, (subgroups, classes) = torch.from_numpy(outputs.samples), promises.shape(len(task.classes))
    groups = torch.from_numpy(outputs.subgroups) * classes + (targets[:, None] if promises.by_class else 0)
    scores = task.conformal_scores(samples, targets, scaling)[:, None].expand(groups.shape)
    positives = torch.zeros(0)
    if promises.sensitivity:
        positives = task.conformal_scores(samples, targets, calibrated.scaling)[targets == promises.positive]
    return Histograms(
        Histogram.of(scores[groups >= 0], groups[groups >= 0], subgroups * classes),
        Histogram.of(logs(torch.from_numpy(outputs.strangeness(task))), torch.from_numpy(outputs.novel @ [1, 2]), 4),
        Histogram.of(positives),
    )


def answer_counts(
    task: Task, outputs: ModelOutputs, targets: Tensor, calibrated: Calibrated, max_error: float
) -> Tensor:
    """Count the familiar rows' answers, and the wrong ones, by predicted class and confidence. See `count_answers`."""
    prediction = outputs.answers(task, calibrated)
    familiar = prediction.status != "unfamiliar"
    labels = task.predicted_classes(prediction)[familiar]
    odds, said = log_odds(present(prediction.probabilities)[familiar], labels), torch.from_numpy(labels)
    return count_answers(odds, said, said != targets[familiar], len(task.classes), max_error)


def calibrate_locally(
    task: Task, outputs: ModelOutputs, targets: Tensor, lots: Array, before: Calibrated, promises: Promises
) -> tuple[Calibrated, Histograms]:
    """Return the calibration for rows like these, and the histograms that its thresholds were set from.

    Sets keep the conformal scores of before, so all rows can both fit the probabilities and set the thresholds. An
    interval must move with its prediction, so in regression the rows are divided by their `lots`, [N] in [0, 1).
    """
    first, everything = lots < 1 - THRESHOLD_SHARE, np.ones(len(lots), bool)
    fitting: Any = everything if task.classes else first
    setting: Any = everything if task.classes else ~first
    weight = len(np.unique(lots[fitting])) / max(1, fitting.sum())  # a group has one lot, and counts as one row
    scaling = task.recalibrate(torch.from_numpy(outputs.samples[:, fitting]), targets[fitting], before.scaling, weight)
    of_scores = (before.calibration or before).scaling if task.classes else scaling
    calibrated, outputs, targets = replace(before, scaling=scaling), outputs[setting], targets[setting]
    found = score_histograms(task, outputs, targets, calibrated, of_scores, promises)
    calibrated = set_thresholds(calibrated, of_scores, found, promises)
    if cap := promises.max_error:
        calibrated = cap_errors(calibrated, answer_counts(task, outputs, targets, calibrated, cap), cap)
    return calibrated, found

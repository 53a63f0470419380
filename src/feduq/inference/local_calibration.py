"""Calibrating a trained model anew on labelled rows that are at hand, and that it did not train on."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.promises import Histograms, Promises, cap_errors, set_thresholds
from feduq.calibration.statuses import Calibrated
from feduq.data.holdout import THRESHOLD_SHARE
from feduq.data.rows import Array
from feduq.inference.calibration_sums import answer_counts, score_histograms
from feduq.inference.model_outputs import ModelOutputs
from feduq.tasks.task import Task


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

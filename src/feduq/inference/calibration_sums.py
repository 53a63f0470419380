"""The sums over labelled rows from which thresholds are set, at the workers or at one site alone."""

import torch
from torch import Tensor

from feduq.calibration.error_bound import count_answers
from feduq.calibration.histogram import Histogram
from feduq.calibration.promises import Histograms, Promises
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Calibrated, log_odds
from feduq.calibration.temperature import logs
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

"""The part of an ONNX graph that turns samples into answers, as `Task.predict` and `ModelOutputs.answers` do.

S counts the samples, N the rows and K the classes. All values are doubles.
"""

import math
from dataclasses import dataclass

import numpy as np

from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import STATUSES
from feduq.errors import FeduqError
from feduq.inference.export.graph import ROWS, Value
from feduq.inference.trained_model import TrainedModel
from feduq.inference.user_scores import BUILT_IN_SCORES
from feduq.tasks.classification import SOFTENING, Classification
from feduq.tasks.regression import Regression

OUTPUTS = ("prediction", "probabilities", "set", "status", "mean", "std", "lower", "upper", *BUILT_IN_SCORES)


@dataclass(frozen=True)
class Encoded:
    """What a graph knows of its rows before the network runs."""

    x: Value  # the network's input
    novel: tuple[Value, Value] | None = None  # [N] each: the row has a gap, and a category, that training never saw
    subgroups: Value | None = None  # [N, columns], as `memberships` gives them


@dataclass(frozen=True)
class _Answers:
    """What the scores and the status need of a task's answers, [N] each."""

    scores: dict[str, Value]
    spread: Value  # as `Task.spread` gives it
    clear: Value | None = None  # the answer is ok if its row is familiar; None where all are


def add_outputs(model: TrainedModel, rows: Encoded, samples: Value, distances: Value | None) -> None:
    """Add the answers, the scores and the status to the graph's outputs."""
    graph, task, calibration, thresholds = samples.graph, model.schema.task, model.calibrated.calibration, None
    if calibration:
        thresholds = graph.constant(calibration.thresholds.numpy())  # [N or 1, K or 1]
        thresholds = thresholds.take(rows.subgroups, 0).reduce("Max", 1) if rows.subgroups else thresholds
    if isinstance(task, Classification):
        answers = _classification(model, samples, thresholds)
    elif isinstance(task, Regression):
        answers = _regression(model, task, samples, thresholds)
    else:
        raise FeduqError(f"The model cannot be exported: only classification and regression can, not {task.name}.")
    if calibration:
        # It is asked whether a row is near, so that one whose outputs are NaN is unfamiliar.
        unfamiliar = ~(_log(distances or answers.spread) <= float(calibration.familiar)) | answers.spread.op("IsNaN")
        for novel, flagged in zip(rows.novel or (), calibration.flags_novel, strict=False):
            unfamiliar = unfamiliar | novel if flagged else unfamiliar
        status = unfamiliar.where(2, (~answers.clear).cast(np.int64) if answers.clear else 0)
        graph.output("status", graph.constant(STATUSES).take(status, 0), str, [ROWS])
    for name, score in (answers.scores | ({"distance": distances} if distances else {})).items():
        graph.output(name, score, float, [ROWS])


def _classification(model: TrainedModel, samples: Value, thresholds: Value | None) -> _Answers:
    graph, calibrated, classes = samples.graph, model.calibrated, np.array(model.schema.classes)
    mean, count = samples.reduce("Mean", 0), len(classes)
    scores = {"entropy": _entropy(mean, 1)}
    if len(model.posterior) > 1:
        scores["variance"] = (samples - mean).square().reduce("Mean", 0).reduce("Max", 1)
        scores["mutual_information"] = (scores["entropy"] - _entropy(samples, 2).reduce("Mean", 0)).op("Max", 0.0)
    softened = _entropy((_log(mean) / SOFTENING).op("Softmax", axis=1), 1)
    spread = softened / (softened.op("Neg") + math.log(count)).op("Max", 1e-12)
    logits = _logits(calibrated.scaling, mean)
    probabilities = logits.op("Softmax", axis=1)
    labels = (logits + np.array(calibrated.decision or 0.0, float)).op("ArgMax", axis=1, keepdims=0)
    graph.output("prediction", graph.constant(classes).take(labels, 0), classes.dtype, [ROWS])
    graph.output("probabilities", probabilities, float, [ROWS, count])
    if not (calibration := calibrated.calibration):
        return _Answers(scores, spread)
    sets = _label_scores(_logits(calibration.scaling, mean).op("Softmax", axis=1), count) <= thresholds
    graph.output("set", sets, bool, [ROWS, count])
    predicted = labels.unsqueeze(1).op("Equal", np.arange(count))
    if calibration.least_log_odds is None:
        return _Answers(scores, spread, ~sets.op("Xor", predicted).any(1))
    sure = _label_scores(probabilities, count).op("Neg") >= calibration.least_log_odds.numpy()
    return _Answers(scores, spread, (sure & predicted).any(1))


def _regression(model: TrainedModel, task: Regression, samples: Value, thresholds: Value | None) -> _Answers:
    means, stds, scaling = samples.take(0, 2), samples.take(1, 2), model.calibrated.scaling
    mean = means.reduce("Mean", 0)
    variance = (means - mean).square().reduce("Mean", 0)
    std = (stds.square().reduce("Mean", 0) + variance).op("Sqrt")
    scores, spread = {"entropy": (std * math.sqrt(2 * math.pi * math.e)).op("Log")}, std / float(task.target_std)
    if len(model.posterior) > 1:
        scores["variance"] = variance
        scores["mutual_information"] = (std.op("Log") - stds.op("Log").reduce("Mean", 0)).op("Max", 0.0)
    shift, stretch = np.broadcast_to(np.array(scaling.bias or 0.0, float), 2)
    mean, std = mean / float(scaling.temperature) + shift, std * np.exp(stretch)
    answers = {"prediction": mean, "mean": mean, "std": std}
    if thresholds:
        reach = thresholds.take(0, 1).op("Exp") * std
        answers |= {"lower": mean - reach, "upper": mean + reach}
    for name, value in answers.items():
        samples.graph.output(name, value.op("Max", 0.0) if task.nonnegative else value, float, [ROWS])
    return _Answers(scores, spread)


def _log(values: Value) -> Value:
    return values.op("Max", np.finfo(float).tiny).op("Log")


def _entropy(probabilities: Value, axis: int) -> Value:
    return (probabilities * _log(probabilities)).reduce("Sum", axis).op("Abs")


def _logits(scaling: Scaling, probabilities: Value) -> Value:
    return _log(probabilities) / float(scaling.temperature) + np.array(scaling.bias or 0.0, float)


def _label_scores(probabilities: Value, classes: int) -> Value:
    """Return each label's conformal score, [N, K], as `label_scores` does."""
    top = probabilities.op("ArgMax", axis=1, keepdims=1).op("Equal", np.arange(classes))
    others = top.where(0.0, probabilities).reduce("Sum", 1, keep=True)
    return _log(top.where(others, probabilities.op("Neg") + 1.0)) - _log(probabilities)

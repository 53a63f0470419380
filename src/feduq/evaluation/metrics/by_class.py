"""The figures for each class, the outcome's AUROC, the baseline and the confusion matrix."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
from torch import Tensor

from feduq.calibration.confidence_intervals import auroc_and_variance, auroc_interval, wilson_interval
from feduq.calibration.conformal import label_scores
from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.task import ratio


def _class_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Sum each class's rows, answers, right answers and covered rows, [K] each, and rank its probabilities."""
    task, p = context.task, present(prediction.probabilities)
    classes, weights = np.arange(p.shape[1]), task.truth_weights(truth)
    real, said = (own[:, None] == classes for own in (task.outcome(truth), task.predicted_classes(prediction)))
    known, marks = weights > 0, {"real": real, "said": said, "right": real & said}  # [N, K] each
    sums = {"rows": real[known].sum(0), "answers": said.sum(0)}
    sums["probabilities"] = context.ranked(p[known], _odds, 2 * classes + real[known], 2 * len(classes))
    if prediction.status is not None:
        ok = said & (prediction.status == "ok")[:, None]
        marks |= {"covered": real & present(prediction.sets), "ok": ok, "ok_wrong": ok & ~real}
    return sums | {name: weights @ own for name, own in marks.items()}


def _odds(probabilities: Tensor) -> Tensor:
    return -label_scores(probabilities)


def _class_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    ranks, rows, right, total = sums["probabilities"].by_group(), sums["real"], sums["right"], float(sums["said"].sum())
    aurocs = [auroc_and_variance(ranks[2 * k], ranks[2 * k + 1]) for k in range(len(rows))]
    classes = {}
    for k, (label, auroc) in enumerate(zip(context.task.classes, aurocs, strict=True)):
        own = {"rows": int(sums["rows"][k]), "predicted": int(sums["answers"][k]), "recall": ratio(right[k], rows[k])}
        own |= {"precision": ratio(right[k], sums["said"][k]), "auroc": auroc and auroc[0]}
        if "covered" in sums:
            own["coverage"] = ratio(sums["covered"][k], rows[k])
            own |= {"ok_share": ratio(sums["ok"][k], total), "ok_error": ratio(sums["ok_wrong"][k], sums["ok"][k])}
        classes[str(label)] = own
    # The mean over classes has at most the mean of their standard errors. Two classes have the same AUROC.
    found = [auroc for auroc in aurocs[len(rows) == 2 :] if auroc]
    outcome = (fmean(a for a, _ in found), fmean(math.sqrt(v) for _, v in found) ** 2) if found else None
    return {
        "auroc": outcome and outcome[0],
        "baseline": {"accuracy": ratio(rows.max(), total)},
        "intervals": {
            "auroc": outcome and auroc_interval(*outcome),
            "accuracy": wilson_interval(float(right.sum() / total), total),
        },
        "classes": classes,
    }


BY_CLASS = Metric(_class_sums, _class_figures, listed=True)


_MOST_CLASSES = 30  # a larger matrix cannot be read


def _confusion_sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    if (classes := len(context.task.classes)) > _MOST_CLASSES:
        return {}
    weights, truth = context.task.truth_weights(truth), context.task.outcome(truth)
    cells = (truth * classes + context.task.predicted_classes(prediction))[truth >= 0]
    return {"counts": np.bincount(cells, weights[truth >= 0], classes**2).astype(float).reshape(classes, classes)}


def _confusion_figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    return {"confusion": sums["counts"].round().astype(int).tolist()}


CONFUSION = Metric(_confusion_sums, _confusion_figures, listed=True)

"""How well each uncertainty score finds unfamiliar input and wrong answers: AUROC, AUPR and FPR95."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.calibration.scaling import logs
from feduq.data.rows import Array
from feduq.errors import warn
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.metrics import aupr, auroc, fpr95
from feduq.tasks.prediction import Prediction, subset


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    known, wrong = np.flatnonzero(context.task.truth_weights(truth)), context.task.errors(prediction, truth)
    return _ranked(subset(prediction, known), wrong[known] > context.error_cutoff, context)


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    tested, ood = {name: scores.by_group() for name, scores in sums.items()}, {}
    for key, prediction in context.ood.items():
        unfamiliar = _ranked(prediction, np.zeros(len(prediction), bool), context)
        ood[key] = {
            name: _detection(name, np.concatenate(tested[name]), unfamiliar[name].by_group()[0]) for name in tested
        }
    return {"ood": ood, "errors": {name: _detection(name, right, wrong) for name, (right, wrong) in tested.items()}}


def _ranked(prediction: Prediction, wrong: Array, context: MetricContext) -> dict[str, Any]:
    """Rank each uncertainty score in two groups: the rows that are not `wrong`, and those that are."""
    return {
        name: context.ranked(scores, context.task.entropy_position if name == "entropy" else logs, wrong, 2)
        for name, scores in prediction.scores.items()
    }


def _detection(score: str, negatives: Array, positives: Array) -> dict[str, float | None]:
    """Return how well a score tells positives from negatives. The figures are None if it is not always finite."""
    defined = np.isfinite(negatives).all() and np.isfinite(positives).all()
    if not defined:
        warn(f'The score "{score}" is NaN or infinite for some rows, so its figures are undefined.')
    measures = {"auroc": auroc, "aupr": aupr, "fpr95": fpr95}
    return {name: measure(negatives, positives) if defined else None for name, measure in measures.items()}


DETECTION = Metric(_sums, _figures)

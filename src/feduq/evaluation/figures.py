"""The figures of one run of results.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feduq import metrics
from feduq.data.labels import Label
from feduq.data.rows import Array
from feduq.evaluation.exam import Exam
from feduq.predictor.prediction import Prediction, subset


def figures(exam: Exam, classes: Sequence[Label], test: Prediction, ood: Mapping[str, Prediction]) -> dict[str, Any]:
    truth = exam.truth(classes)
    result = _quality(test, truth)
    result["ood"] = {
        name: {score: _detection(values, strange.scores[score]) for score, values in test.scores.items()}
        for name, strange in ood.items()
    }
    wrong = _probabilities(test).argmax(1) != truth
    result["errors"] = {score: _detection(values[~wrong], values[wrong]) for score, values in test.scores.items()}
    result["classes"] = {str(label): _one_class(test, truth, place) for place, label in enumerate(classes)}
    parts = {
        "tests": exam.places if len(exam.tests) > 1 and not exam.workers else {},
        "workers": exam.workers,
    }
    for key, places in parts.items():
        if places:
            result[key] = {name: _quality(subset(test, at), truth[at]) for name, at in places.items() if len(at)}
    return result


def _quality(prediction: Prediction, truth: Array) -> dict[str, Any]:
    p, known = _probabilities(prediction), truth >= 0
    # A label outside the model's classes is one more class, which it gives no probability.
    extended = np.pad(p, ((0, 0), (0, 1))), np.where(known, truth, p.shape[1])
    return {
        "rows": len(truth),
        "accuracy": float((p.argmax(1) == truth).mean()),
        "nll": metrics.nll(p[known], truth[known]) if known.any() else None,
        "ece": metrics.ece(*extended),
        "brier": metrics.brier(p[known], truth[known]) if known.any() else None,
    }


def _detection(negatives: Array, positives: Array) -> dict[str, float | None]:
    defined = np.isfinite(negatives).all() and np.isfinite(positives).all()  # the user's own score may not be
    measures = {"auroc": metrics.auroc, "aupr": metrics.aupr, "fpr95": metrics.fpr95}
    return {name: measure(negatives, positives) if defined else None for name, measure in measures.items()}


def _one_class(prediction: Prediction, truth: Array, place: int) -> dict[str, Any]:
    p = _probabilities(prediction)
    said, real = p.argmax(1) == place, truth == place
    return {
        "rows": int(real.sum()),
        "recall": _share(said[real]),
        "precision": _share(real[said]),
        "auroc": metrics.auroc(p[~real, place], p[real, place]),
    }


def _share(flags: Array) -> float | None:
    return float(flags.mean()) if len(flags) else None


def _probabilities(prediction: Prediction) -> Array:
    assert prediction.probabilities is not None
    return prediction.probabilities

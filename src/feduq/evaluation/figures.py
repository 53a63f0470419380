"""The figures of one run of results.json."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feduq import metrics
from feduq.calibration.statuses import STATUSES
from feduq.calibration.temperature import tempered
from feduq.data.rows import Array
from feduq.errors import warn
from feduq.evaluation.datasets import EvaluationSets
from feduq.inference.prediction import Prediction, present, subset
from feduq.schema.schema import Schema


def figures(sets: EvaluationSets, schema: Schema, test: Prediction, ood: Mapping[str, Prediction]) -> dict[str, Any]:
    truth = sets.truth(schema)
    quality = _of_quantities if schema.regression else _of_classes
    result, wrong = quality(test, truth), mistakes(test, truth)
    result["ood"] = {
        name: {score: detection(score, values, strange.scores[score]) for score, values in test.scores.items()}
        for name, strange in ood.items()
    }
    result["errors"] = {score: detection(score, values[~wrong], values[wrong]) for score, values in test.scores.items()}
    if test.status is not None:
        result["status"] = {status: _one_status(test, truth, status) for status in STATUSES[:: 1 + schema.regression]}
        result["unfamiliar"] = {name: _share(present(strange.status) == "unfamiliar") for name, strange in ood.items()}
    if not schema.regression:
        result["classes"] = {str(label): _one_class(test, truth, place) for place, label in enumerate(schema.classes)}
    for key, places in {"tests": sets.places if len(sets.tests) > 1 else {}, "workers": sets.workers}.items():
        if places:
            result[key] = {name: quality(subset(test, at), truth[at]) for name, at in places.items()}
    return result


def mistakes(prediction: Prediction, truth: Array) -> Array:
    """The wrong answers. In regression they are the tenth with the largest errors."""
    if prediction.probabilities is not None:
        return prediction.probabilities.argmax(1) != truth
    error = np.abs(present(prediction.mean) - truth)
    return error > np.quantile(error, 0.9)


def before_temperature(prediction: Prediction, truth: Array, temperature: float) -> dict[str, float]:
    p = tempered(torch.from_numpy(present(prediction.probabilities)), 1 / temperature).numpy()
    return {"temperature": temperature, "ece_uncalibrated": _ece(p, truth)}


def under_attack(prediction: Prediction, truth: Array) -> dict[str, float]:
    if prediction.mean is not None:
        return {"fgsm_rmse": _of_quantities(prediction, truth)["rmse"]}
    return {"fgsm_accuracy": float(np.mean(~mistakes(prediction, truth)))}


def _ece(p: Array, truth: Array) -> float:
    """A label outside the model's classes is one more class, which it gives no probability."""
    return metrics.ece(np.pad(p, ((0, 0), (0, 1))), np.where(truth >= 0, truth, p.shape[1]))


def _of_classes(prediction: Prediction, truth: Array) -> dict[str, Any]:
    p, known = present(prediction.probabilities), truth >= 0
    sets = {}
    if prediction.sets is not None:
        covered = prediction.sets[np.arange(len(truth)), truth] & known
        sets = {"coverage": float(covered.mean()), "set_size": float(prediction.sets.sum(1).mean())}
    return {
        "rows": len(truth),
        "accuracy": float((p.argmax(1) == truth).mean()),
        "nll": metrics.nll(p[known], truth[known]) if known.any() else None,
        "ece": _ece(p, truth),
        "brier": metrics.brier(p[known], truth[known]) if known.any() else None,
        **sets,
    }


def _of_quantities(prediction: Prediction, truth: Array) -> dict[str, Any]:
    error, std = present(prediction.mean) - truth, present(prediction.std)
    intervals = {}
    if prediction.lower is not None and prediction.upper is not None:
        width = float((prediction.upper - prediction.lower).mean())
        covered = (prediction.lower <= truth) & (truth <= prediction.upper)
        intervals = {"coverage": float(covered.mean()), "interval_width": width if np.isfinite(width) else None}
    return {
        "rows": len(truth),
        "rmse": float(np.sqrt(np.mean(error**2))),
        "mae": float(np.abs(error).mean()),
        "nll": float(np.mean(np.log(2 * np.pi * std**2) + (error / std) ** 2) / 2),
        **dict.fromkeys(("accuracy", "ece", "brier")),
        **intervals,
    }


def detection(score: str, negatives: Array, positives: Array) -> dict[str, float | None]:
    defined = np.isfinite(negatives).all() and np.isfinite(positives).all()
    if not defined:
        warn(f'The score "{score}" is NaN or infinite for some rows, so its figures are undefined.')
    measures = {"auroc": metrics.auroc, "aupr": metrics.aupr, "fpr95": metrics.fpr95}
    return {name: measure(negatives, positives) if defined else None for name, measure in measures.items()}


def _one_class(prediction: Prediction, truth: Array, place: int) -> dict[str, Any]:
    p = present(prediction.probabilities)
    said, real = p.argmax(1) == place, truth == place
    return {
        "rows": int(real.sum()),
        "recall": _share(said[real]),
        "precision": _share(real[said]),
        "auroc": metrics.auroc(p[~real, place], p[real, place]),
        **({} if prediction.sets is None else {"coverage": _share(prediction.sets[real, place])}),
    }


def _one_status(prediction: Prediction, truth: Array, status: str) -> dict[str, Any]:
    marked = present(prediction.status) == status
    if prediction.mean is None:
        return {"share": _share(marked), "accuracy": _share(~mistakes(prediction, truth)[marked])}
    squared = _share((prediction.mean - truth)[marked] ** 2)
    return {"share": _share(marked), "rmse": None if squared is None else squared**0.5}


def _share(flags: Array) -> float | None:
    return float(flags.mean()) if len(flags) else None

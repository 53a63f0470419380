"""Putting a predictor, or a rival's function, through an exam."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from feduq.data.arrays import as_array
from feduq.data.labels import distinct, shared_order
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError, cause
from feduq.evaluation import fgsm
from feduq.evaluation.datasets import EvaluationSets
from feduq.evaluation.figures import before_temperature, figures, under_attack
from feduq.inference.prediction import Prediction, from_samples, joined
from feduq.inference.predictor import Change, Predictor
from feduq.inference.scores import Score
from feduq.schema.schema import Schema, as_given

ExternalMethod = Callable[[Any], Any]


@dataclass(frozen=True)
class MethodResult:
    """One run's figures, and the predictions that the report draws from."""

    run: dict[str, Any]
    test: Prediction
    ood: dict[str, Prediction]


def evaluate_model(
    predictor: Predictor, sets: EvaluationSets, scores: Mapping[str, Score], attack: float | None = None
) -> MethodResult:
    """`attack` is the size of FGSM's step."""

    def predict(rows: Rows, change: Change | None = None) -> Prediction:
        return joined(predictor._predictions(rows, {**predictor._scores, **scores}, change), len(rows))

    def predict_attacked(rows: Rows, size: float) -> Prediction:
        y = predictor._schema.targets(rows.labels)
        return predict(rows, lambda x, at: fgsm.attacked(predictor._sampler, x, y[at], size))

    attacked = joined((predict_attacked(rows, attack) for rows in sets.tests.values()), len(sets)) if attack else None
    trial = _result(predict, sets, predictor._schema, *origin(predictor), attacked)
    calibration = predictor._calibrated.calibration
    if calibration and not predictor._schema.regression:
        trial.run.update(before_temperature(trial.test, sets.truth(predictor._schema), float(calibration.temperature)))
    return trial


def origin(predictor: Predictor) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a run says before and after its figures."""
    record, cost = predictor._record, predictor._record.cost
    tail = {"bytes_up": cost.bytes_up, "bytes_down": cost.bytes_down, "train_seconds": cost.seconds}
    head = {"method": predictor.method, "seed": predictor.config["seed"]}
    return head, tail | {"calibration_bytes": predictor._calibrated.bytes} | record.remarks


def evaluate_external(
    name: str,
    external: ExternalMethod,
    sets: EvaluationSets,
    schema: Schema | None,
    seed: int,
    scores: Mapping[str, Score],
) -> MethodResult:
    """Without a schema, the task is told from the test labels and the width of the rival's answer."""
    known = schema or _guessed(name, sets, _answer(name, external, next(iter(sets.tests.values())), 2).shape[2])

    def predict(rows: Rows) -> Prediction:
        return from_samples(sample_external(name, external, rows, known), known, scores)

    tail = dict.fromkeys(("bytes_up", "bytes_down", "train_seconds"))
    return _result(predict, sets, known, {"method": name, "seed": seed}, tail)


def sample_external(name: str, external: ExternalMethod, rows: Rows, schema: Schema, most: int | None = None) -> Array:
    samples = _answer(name, external, rows, most)
    if schema.regression:
        if samples.shape[2] != 2 or not (np.isfinite(samples).all() and samples[..., 1].min() > 0):
            raise FeduqError(f'The method "{name}" must give [S, N, 2]: a mean, and a standard deviation above 0.')
        return samples
    if samples.shape[2] != schema.outputs:
        raise FeduqError(f'The method "{name}" gives {samples.shape[2]} probabilities for {schema.outputs} classes.')
    if not (samples.min() >= 0 and np.allclose(samples.sum(2), 1, atol=0.02)):
        raise FeduqError(f'The method "{name}" must give probabilities that sum to 1. Apply a softmax to logits.')
    return samples / samples.sum(2, keepdims=True)


def _answer(name: str, external: ExternalMethod, rows: Rows, most: int | None) -> Array:
    x = as_given(rows.x[:most])
    try:
        answer = external(torch.from_numpy(x) if rows.tensors else x)
    except Exception as error:
        raise FeduqError(f'The method "{name}" failed on {rows.origin} ({cause(error)}).') from error
    samples = as_array(f'The method "{name}"', "its answer", answer).astype(float)
    if samples.ndim != 3 or not len(samples) or samples.shape[1] != len(x):
        raise FeduqError(
            f'The method "{name}" must give [S, {len(x)}, K] for {len(x)} rows, but it gave {list(samples.shape)}. '
            "For a single prediction, return p[None]."
        )
    return samples


def _guessed(name: str, sets: EvaluationSets, width: int) -> Schema:
    found = shared_order(label for rows in sets.tests.values() for label in distinct(rows.labels)[0])
    blank = Schema("float", (), "float32")
    if len(found) == width:
        return replace(blank, classes=found)
    if set(found) <= set(range(width)):
        return replace(blank, classes=tuple(range(width)))
    if width == 2 and not isinstance(found[0], str):
        return blank
    raise FeduqError(
        f'The method "{name}" gives {width} probabilities, but the test rows have {len(found)} classes. '
        f"Label them 0 to {width - 1}, by column."
    )


def _result(
    predict: Callable[[Rows], Prediction],
    sets: EvaluationSets,
    schema: Schema,
    head: dict[str, Any],
    tail: dict[str, Any],
    attacked: Prediction | None = None,
) -> MethodResult:
    test = joined(map(predict, sets.tests.values()), len(sets))
    ood = {name: predict(rows) for name, rows in sets.ood.items()}
    if attacked is not None:
        ood[fgsm.KEY], tail = attacked, under_attack(attacked, sets.truth(schema)) | tail
    return MethodResult(head | figures(sets, schema, test, ood) | tail, test, ood)

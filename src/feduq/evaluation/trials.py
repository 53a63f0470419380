"""Putting a predictor, or a rival's function, through an exam."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from feduq.data.arrays import as_array
from feduq.data.labels import Label, plain, shared_order
from feduq.data.rows import Rows
from feduq.errors import FeduqError, cause
from feduq.evaluation.exam import Exam
from feduq.evaluation.figures import figures
from feduq.predictor.prediction import Prediction, from_probabilities, joined
from feduq.predictor.predictor import Predictor
from feduq.predictor.scores import Score

Rival = Callable[[Any], Any]


@dataclass(frozen=True)
class Trial:
    """One run's figures, and the predictions that the report draws from."""

    run: dict[str, Any]
    test: Prediction
    ood: dict[str, Prediction]


def try_predictor(predictor: Predictor, exam: Exam, scores: Mapping[str, Score]) -> Trial:
    def predict(rows: Rows) -> Prediction:
        return joined(predictor._predictions(rows, {**predictor._scores, **scores}), len(rows))

    cost = predictor._record.cost
    head = {"method": predictor.method, "seed": predictor.config["seed"]}
    tail = {"bytes_up": cost.bytes_up, "bytes_down": cost.bytes_down, "train_seconds": cost.seconds}
    return _trial(predict, exam, predictor.classes, head, tail)


def try_rival(
    name: str,
    rival: Rival,
    exam: Exam,
    classes: Sequence[Label] | None,
    seed: int,
    scores: Mapping[str, Score],
) -> Trial:
    """Without `classes`, they are told from the test labels and the width of the rival's answer."""
    if classes is None:
        classes = _classes(name, exam, sample_rival(name, rival, next(iter(exam.tests.values())), 2).shape[2])

    def predict(rows: Rows) -> Prediction:
        return from_probabilities(sample_rival(name, rival, rows, classes=len(classes)), np.array(classes), scores)

    tail = dict.fromkeys(("bytes_up", "bytes_down", "train_seconds"))
    return _trial(predict, exam, classes, {"method": name, "seed": seed}, tail)


def sample_rival(name: str, rival: Rival, rows: Rows, most: int | None = None, classes: int | None = None) -> Any:
    x = np.array(rows.x[:most])
    try:
        answer = rival(torch.from_numpy(x) if rows.tensors else x)
    except Exception as error:
        raise FeduqError(f'The method "{name}" failed on {rows.origin} ({cause(error)}).') from error
    samples = as_array(f'The method "{name}"', "its answer", answer).astype(float)
    if samples.ndim != 3 or not len(samples) or samples.shape[1:] != (len(x), classes or samples.shape[2]):
        raise FeduqError(
            f'The method "{name}" must give probabilities [S, {len(x)}, {classes or "K"}] for {len(x)} rows, '
            f"but it gave {list(samples.shape)}. For a single prediction, return p[None]."
        )
    if not (samples.min() >= 0 and np.allclose(samples.sum(2), 1, atol=0.02)):
        raise FeduqError(f'The method "{name}" must give probabilities that sum to 1. Apply a softmax to logits.')
    return samples / samples.sum(2, keepdims=True)


def _classes(name: str, exam: Exam, width: int) -> Sequence[Label]:
    found = shared_order(plain(label) for rows in exam.tests.values() for label in set(rows.labels.tolist()))
    if len(found) == width:
        return found
    if set(found) <= set(range(width)):
        return range(width)
    raise FeduqError(
        f'The method "{name}" gives {width} probabilities, but the test rows have {len(found)} classes. '
        f"Label them 0 to {width - 1}, by column."
    )


def _trial(
    predict: Callable[[Rows], Prediction],
    exam: Exam,
    classes: Sequence[Label],
    head: dict[str, Any],
    tail: dict[str, Any],
) -> Trial:
    test = joined(map(predict, exam.tests.values()), len(exam))
    ood = {name: predict(rows) for name, rows in exam.ood.items()}
    return Trial(head | figures(exam, classes, test, ood) | tail, test, ood)

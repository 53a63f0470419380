"""Judging the functions of `others`: methods that were trained outside feduq and only give probabilities."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from feduq.calibration.statuses import UNCALIBRATED
from feduq.data.arrays import as_array
from feduq.data.labels import distinct, shared_order
from feduq.data.rows import Array, Rows, as_given
from feduq.data.tables.table import plain_labels
from feduq.errors import FeduqError, calling_user_code
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.local_evaluation import MethodResult, judge
from feduq.inference.user_scores import Score, own_scores
from feduq.tasks.classification import Classification
from feduq.tasks.prediction import Prediction
from feduq.tasks.regression import Regression
from feduq.tasks.task import Task

ExternalMethod = Callable[[Any], Any]


def evaluate_external(
    name: str, external: ExternalMethod, sets: EvaluationSets, task: Task | None, seed: int, scores: Mapping[str, Score]
) -> MethodResult:
    """Judge one function. Without a task, it is told from the test labels and the width of the function's answer."""
    known = task or _guess_task(name, sets, _answer(name, external, next(iter(sets.tests.values())), 2).shape[2])

    def predict(rows: Rows) -> Prediction:
        samples = sample_external(name, external, rows, known)
        prediction = known.predict(samples)
        return replace(prediction, scores=prediction.scores | own_scores(scores, samples))

    result = judge(predict, sets, known, UNCALIBRATED, {})
    cost = dict.fromkeys(("bytes_up", "bytes_down", "train_seconds"))
    return replace(result, run={"method": name, "seed": seed} | result.run | cost)


def sample_external(name: str, external: ExternalMethod, rows: Rows, task: Task, most: int | None = None) -> Array:
    """Return a function's samples for the rows, or for the first `most`, checked against the task: [S, N, K]."""
    return task.checked_samples(_answer(name, external, rows, most), f'The method "{name}"')


def _answer(name: str, external: ExternalMethod, rows: Rows, most: int | None) -> Array:
    """Call the function on rows in the form that the user gave them, and check that it gives [S, N, K]."""
    x = as_given(rows.x[:most])
    with calling_user_code(f'The method "{name}" failed on {rows.origin}'):
        answer = external(torch.from_numpy(x) if rows.tensors else x)
    samples = as_array(f'The method "{name}"', "its answer", answer).astype(float)
    if samples.ndim != 3 or not len(samples) or samples.shape[1] != len(x):
        raise FeduqError(
            f'The method "{name}" must give [S, {len(x)}, K] for {len(x)} rows, but it gave {list(samples.shape)}. '
            "For a single prediction, return p[None]."
        )
    return samples


def _guess_task(name: str, sets: EvaluationSets, width: int) -> Task:
    """Tell the task from the test labels and the width of the function's answer."""
    found = shared_order(label for rows in sets.tests.values() for label in distinct(plain_labels(rows))[0])
    if len(found) == width:
        return Classification(classes=found)
    if set(found) <= set(range(width)):
        return Classification(classes=tuple(range(width)))
    if width == 2 and not isinstance(found[0], str):
        return Regression()
    raise FeduqError(
        f'The method "{name}" gives {width} probabilities, but the test rows have {len(found)} classes. '
        f"Label them 0 to {width - 1}, by column."
    )

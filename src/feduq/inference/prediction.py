"""The answers for a set of rows."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.statuses import Calibration, is_clear
from feduq.calibration.temperature import tempered
from feduq.data.rows import Array, Index
from feduq.inference.scores import Score, class_scores, own_scores, quantity_scores
from feduq.models.objective import mixture
from feduq.schema.schema import Schema


@dataclass(frozen=True)
class Prediction:
    """Numpy arrays with one entry for each row. What does not apply is None."""

    probabilities: Array | None = None  # [N, K], in the order of the predictor's classes
    labels: Array | None = None  # [N]
    scores: dict[str, Array] = field(default_factory=dict)  # [N] each; higher means less sure
    sets: Array | None = None  # [N, K]
    status: Array | None = None  # [N]
    mean: Array | None = None  # [N], as the next three, in regression
    std: Array | None = None
    lower: Array | None = None
    upper: Array | None = None

    def __len__(self) -> int:
        return len(next(iter(self.scores.values())))


def from_samples(
    samples: Array,
    schema: Schema,
    scores: Mapping[str, Score],
    distance: Tensor | None = None,
    calibration: Calibration | None = None,
) -> Prediction:
    """The mixture of the samples, [S, N, outputs]. A calibration comes with the distances."""
    more = ({} if distance is None else {"distance": distance.numpy()}) | own_scores(samples, scores)
    if schema.regression:
        mean, std = (part.numpy() for part in mixture(torch.from_numpy(samples)))
        result = Prediction(scores=quantity_scores(samples[..., 0], samples[..., 1], std) | more, mean=mean, std=std)
        if calibration is None or distance is None:
            return result
        reach, status = calibration.half_width * std, calibration.status(distance, np.ones(len(mean), bool))
        return replace(result, lower=mean - reach, upper=mean + reach, status=status)
    mean = samples.mean(0)
    result = Prediction(mean, np.array(schema.classes)[mean.argmax(1)], class_scores(samples) | more)
    if calibration is None or distance is None:
        return result
    p = tempered(torch.from_numpy(mean), float(calibration.temperature))
    sets = calibration.sets(p)
    return replace(result, probabilities=p.numpy(), sets=sets, status=calibration.status(distance, is_clear(sets, p)))


def present(values: Array | None) -> Array:
    """A field that the caller knows to apply."""
    assert values is not None
    return values


def joined(parts: Iterable[Prediction], rows: int) -> Prediction:
    """Consecutive parts as one. Each is copied in as it comes, so that they never pile up."""
    whole, start = None, 0
    for part in parts:
        if whole is None:
            whole = _mapped(part, lambda values: np.empty((rows, *values.shape[1:]), values.dtype))
        for target, values in zip(_arrays(whole), _arrays(part), strict=True):
            target[start : start + len(part)] = values
        start += len(part)
    assert whole is not None
    return whole


def subset(prediction: Prediction, index: Index) -> Prediction:
    return _mapped(prediction, lambda values: values[index])


def _arrays(prediction: Prediction) -> list[Array]:
    values = [getattr(prediction, f.name) for f in fields(prediction)]
    return [*prediction.scores.values(), *(value for value in values if isinstance(value, np.ndarray))]


def _mapped(prediction: Prediction, function: Callable[[Array], Array]) -> Prediction:
    values: dict[str, Any] = {f.name: getattr(prediction, f.name) for f in fields(prediction)}
    arrays: dict[str, Any] = {k: function(v) for k, v in values.items() if isinstance(v, np.ndarray)}
    return Prediction(scores={name: function(score) for name, score in prediction.scores.items()}, **arrays)

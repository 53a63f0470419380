"""A model's answers for a set of rows, and functions that join and select them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feduq.data.rows import Array, Index


@dataclass(frozen=True)
class Prediction:
    """A model's answers for N rows, as numpy arrays. What does not apply is None.

    Attributes:
        probabilities: `[N, K]`, in the order of the predictor's classes, after calibration.
        labels: `[N]`, each row's predicted class, as your own label. It is the likeliest, unless `class_weight` or
            `sensitivity` is set.
        scores: `[N]` for each uncertainty score, by its name. Higher means less sure.
        sets: `[N, K]` booleans: the labels that each row's prediction set holds.
        status: `[N]` of `ok`, `ambiguous` or `unfamiliar`.
        mean: `[N]`, the predicted value in regression.
        std: `[N]`, its standard deviation.
        lower: `[N]`, the lower end of its prediction interval.
        upper: `[N]`, the upper end.
        risk: `[N]`, in survival the chance of an event by the horizon. The classes are then False and True.
        times: `[T]`, the times of the survival curves, from 0 on. The horizon is among them.
        survival: `[N, T]`, the chance of no event up to each of those.
        reasons: `[N]` of text that says why a row is `unfamiliar`, and is empty for any other.
    """

    probabilities: Array | None = None
    labels: Array | None = None
    scores: dict[str, Array] = field(default_factory=dict)
    sets: Array | None = None
    status: Array | None = None
    mean: Array | None = None
    std: Array | None = None
    lower: Array | None = None
    upper: Array | None = None
    reasons: Array | None = None
    risk: Array | None = None
    times: Array | None = None
    survival: Array | None = None
    _last_known: Array | None = field(default=None, repr=False)  # the baseline of a forecast

    def __len__(self) -> int:
        return len(next(iter(self.scores.values())))


def present(values: Array | None) -> Array:
    """Return a field of a prediction that the caller knows not to be None."""
    assert values is not None
    return values


def joined(parts: Iterable[Prediction], rows: int) -> Prediction:
    """Join consecutive predictions, of `rows` rows in all, into one.

    Each part is copied in as it comes, so that the parts never pile up in memory.
    """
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
    """Return the answers for the rows at these indices."""
    return _mapped(prediction, lambda values: values[index])


def _arrays(prediction: Prediction) -> list[Array]:
    return [*prediction.scores.values(), *by_row(prediction).values()]


def by_row(prediction: Prediction) -> dict[str, Array]:
    """Return the fields, other than the scores, that have an entry for each row."""
    return {name: own for name, own in vars(prediction).items() if isinstance(own, np.ndarray) and name != "times"}


def _mapped(prediction: Prediction, function: Callable[[Array], Array]) -> Prediction:
    arrays: dict[str, Any] = {name: function(own) for name, own in by_row(prediction).items()}
    return replace(prediction, scores={name: function(score) for name, score in prediction.scores.items()}, **arrays)

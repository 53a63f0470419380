"""Turning rows into predictions, one batch at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from feduq.calibration.mahalanobis import as_vectors
from feduq.calibration.statuses import STATUSES, Calibrated
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError, cause
from feduq.inference.user_scores import Score, own_scores
from feduq.models.posterior import Sampler
from feduq.tasks.prediction import Prediction

Attack = Callable[[Tensor, slice], Tensor]  # changes the network's input for that stretch of the rows


class Batch(NamedTuple):
    """One batch's input, with each sample's outputs before and after the link, and the first member's features."""

    inputs: Tensor  # as the network got them
    outputs: Tensor  # [S, N, K]
    samples: Array  # [S, N, K]
    features: Tensor  # [N, D]


def sample_batches(sampler: Sampler, rows: Rows, attack: Attack | None = None) -> Iterator[Batch]:
    """Run the posterior on rows that the schema has checked."""
    start = 0
    try:
        for x in sampler.batches(rows.x):
            x = attack(x, slice(start, start + len(x))) if attack else x
            outputs, features = sampler.with_features(x)
            samples = sampler.network.link(outputs).numpy()
            if not (finite := np.isfinite(samples).all((0, 2))).all():
                raise FeduqError(
                    f"{rows.origin}: the model's output for row {start + finite.argmin()} is not finite. "
                    "Its values are extreme, or training diverged and needs a lower lr."
                )
            start += len(x)
            yield Batch(x, outputs, samples, features)
    except (RuntimeError, IndexError) as error:
        raise FeduqError(f"The model failed on {rows.origin} ({cause(error)}).") from error


def predict_batches(
    sampler: Sampler, calibrated: Calibrated, rows: Rows, scores: Mapping[str, Score], attack: Attack | None = None
) -> Iterator[Prediction]:
    """Yield the prediction for each batch of checked rows, with the user's `scores`. No rows give one empty batch."""
    schema, calibration, distance = sampler.network.schema, calibrated.calibration, calibrated.distance
    if not len(rows):
        yield empty_prediction(sampler, calibrated, scores)
    novel = schema.novel(rows.x)
    for x, outputs, samples, features in sample_batches(sampler, rows, attack):
        part = schema.task.predict(samples, calibration)
        if distance:
            distances = distance(as_vectors(features, x, bool(schema.encoder.distance_inputs)))
            part.scores["distance"] = distances.numpy()
            if calibration:
                part = replace(
                    part, status=calibration.status(novel[: len(x)], distances, part.sets, part.probabilities)
                )
        if scores:
            logits, vectors = outputs.cpu().double().numpy(), features.cpu().numpy()
            part.scores.update(own_scores(scores, samples, logits=logits, features=vectors))
        novel = novel[len(x) :]
        yield part


def empty_prediction(sampler: Sampler, calibrated: Calibrated, scores: Iterable[str] = ()) -> Prediction:
    """Return the prediction for no rows, which has all the fields and scores that others would have."""
    task = sampler.network.schema.task
    part = task.predict(np.ones((len(sampler.posterior), 0, task.outputs)), calibrated.calibration)
    part.scores.update(dict.fromkeys(["distance", *scores] if calibrated.distance else scores, np.zeros(0)))
    return replace(part, status=np.array(STATUSES)[:0] if calibrated.calibration else None)

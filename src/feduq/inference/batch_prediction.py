"""Turning rows into predictions, one batch at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.detector import Detector
from feduq.calibration.statuses import Calibrated
from feduq.calibration.subgroups import Subgrouping, memberships
from feduq.data.rows import Array, Rows, parts_of
from feduq.errors import FeduqError, cause
from feduq.inference.model_outputs import ModelOutputs
from feduq.inference.reasons import Reasons
from feduq.inference.user_scores import Score, own_scores
from feduq.models.posterior import Sampler
from feduq.tasks.prediction import Prediction

Attack = Callable[[Tensor, slice], Tensor]  # changes the network's input for that stretch of the rows

# A forward pass takes few rows if its layers are wide. The steps before and after it take this many values at a time.
_VALUES = 2**20


class Batch(NamedTuple):
    """One batch's input, with each sample's outputs before and after the link, and the members' features."""

    inputs: Tensor  # as the network got them
    outputs: Tensor  # [S, N, K]
    samples: Array  # [S, N, K]
    features: Tensor  # [1 or M, N, D]
    layers: Tensor  # [1 or M, N, values]


def sample_batches(
    sampler: Sampler,
    rows: Rows,
    attack: Attack | None = None,
    inputs: Iterable[Tensor] | None = None,
    layers: bool = False,
) -> Iterator[Batch]:
    """Run the posterior on rows that the schema has checked. `inputs` gives their batches, if already encoded."""
    start = 0
    try:
        for x in _encoded(sampler, rows.x) if inputs is None else inputs:
            x = attack(x, slice(start, start + len(x))) if attack else x
            outputs, features, summaries = sampler.with_features(x, layers)
            samples = sampler.network.link(outputs).numpy()
            if not (finite := np.isfinite(samples).all((0, 2))).all():
                raise FeduqError(
                    f"{rows.origin}: the model's output for row {start + finite.argmin()} is not finite. "
                    "Its values are extreme, or training diverged and needs a lower lr."
                )
            start += len(x)
            yield Batch(x, outputs, samples, features, summaries)
    except FeduqError:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise FeduqError(f"The model failed on {rows.origin} ({cause(error)}).") from error


def output_batches(
    sampler: Sampler,
    detector: Detector | None,
    subgroups: Sequence[Subgrouping],
    rows: Rows,
    attack: Attack | None = None,
    inputs: Iterable[Tensor] | None = None,
) -> Iterator[tuple[Batch, ModelOutputs]]:
    """Yield each batch of checked rows with its outputs. No rows give one empty batch."""
    schema, start = sampler.network.schema, 0
    if not len(rows):
        yield _no_rows(sampler), no_outputs(sampler, detector, subgroups)
        return
    novel, members = schema.novel(rows.x), memberships(subgroups, rows.x)
    unreadable, known = schema.unreadable(rows.x), schema.last_known(rows.x)
    for batch in _gathered(sample_batches(sampler, rows, attack, inputs, bool(detector and detector.layers))):
        own = slice(start, start := start + len(batch.inputs))
        measured = batch.features, batch.layers, batch.inputs, schema.encoder.distance_inputs
        distances = detector(*measured).numpy() if detector else None
        marks = novel[own], members[own], unreadable[own], None if known is None else known[own]
        yield batch, ModelOutputs(batch.samples, distances, *marks)


def all_outputs(
    sampler: Sampler, detector: Detector | None, subgroups: Sequence[Subgrouping], rows: Rows
) -> ModelOutputs:
    """Return the outputs for all of the checked rows at once."""
    return ModelOutputs.join([outputs for _, outputs in output_batches(sampler, detector, subgroups, rows)])


def no_outputs(sampler: Sampler, detector: Detector | None, subgroups: Sequence[Subgrouping]) -> ModelOutputs:
    """Return the outputs for no rows, whose answers have all the fields and scores that others would have."""
    distances = None if detector is None else np.zeros((0, 1 + len(detector.layers)))
    marks = np.zeros((0, 3), bool), memberships(subgroups, ()), np.zeros(0, bool), sampler.network.schema.last_known(())
    return ModelOutputs(_no_rows(sampler).samples, distances, *marks)


def predict_batches(
    sampler: Sampler,
    calibrated: Calibrated,
    rows: Rows,
    scores: Mapping[str, Score],
    attack: Attack | None = None,
    explain: bool = False,
) -> Iterator[Prediction]:
    """Yield the prediction for each batch of checked rows, with the user's `scores`. `explain` adds the reasons."""
    schema, calibration, start = sampler.network.schema, calibrated.calibration, 0
    reasons = Reasons(schema.encoder, calibration, calibrated.distance) if explain and calibration else None
    for batch, outputs in output_batches(sampler, calibrated.detector, calibrated.subgroups, rows, attack):
        part = outputs.answers(schema.task, calibrated)
        if reasons:
            texts, flagged = np.full(len(part), "", object), np.flatnonzero(part.status == "unfamiliar")
            if len(flagged):
                texts[flagged] = reasons.of(
                    rows.x[start + flagged], outputs[flagged], batch.features[0, flagged], batch.inputs[flagged]
                )
            if len(lost := np.flatnonzero(outputs.unreadable)):
                why = (text for x in parts_of(rows.x[start + lost]) for text in schema.encoder.why_unreadable(x))
                texts[lost] = [text or before for text, before in zip(why, texts[lost], strict=True)]
            part = replace(part, reasons=texts)
        if scores and len(part):
            logits, vectors = batch.outputs.cpu().double().numpy(), batch.features[0].cpu().numpy()
            part.scores.update(own_scores(scores, batch.samples, logits=logits, features=vectors))
        elif scores:
            part.scores.update(dict.fromkeys(scores, np.zeros(0)))
        start += len(part)
        yield part


def _encoded(sampler: Sampler, x: Any) -> Iterator[Tensor]:
    """Yield what `sampler.batches` does, but encode several batches at once."""
    schema, step = sampler.network.schema, sampler.rows_at_once
    stretch = step * max(1, _VALUES // (step * math.prod(schema.encoder.shape)))
    for start in range(0, len(x), stretch):
        stored = schema.store(x[start : start + stretch]).to(sampler.network.device)
        yield from map(schema.encoder.feed, stored.split(step))


def _gathered(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join consecutive batches until they hold `_VALUES`."""
    waiting: list[Batch] = []
    values = 0
    for batch in batches:
        waiting.append(batch)
        values += batch.inputs.numel() + batch.features.numel() + 8 * batch.samples.size  # several copies are made
        if values >= _VALUES:
            yield _joined(waiting)
            waiting, values = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    inputs, outputs, samples, *seen = zip(*batches, strict=True)
    return Batch(torch.cat(inputs), torch.cat(outputs, 1), np.concatenate(samples, 1), *(torch.cat(p, 1) for p in seen))


def _no_rows(sampler: Sampler) -> Batch:
    samples = np.ones((len(sampler.posterior), 0, sampler.network.schema.task.outputs))
    return Batch(torch.zeros(0), torch.from_numpy(samples), samples, torch.zeros(0), torch.zeros(0))

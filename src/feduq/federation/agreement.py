"""Agreeing on one schema from the workers' statistics. No row is pooled."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from feduq.data.labels import places, shared_order
from feduq.data.schema import Schema, describe
from feduq.errors import FeduqError, listing
from feduq.federation.protocol import MeasureRequest, Statistic, Workers
from feduq.federation.sums import Moments

MOST_CLASSES = 10_000


@dataclass(frozen=True)
class Agreement:
    schema: Schema
    sizes: dict[str, int]
    class_counts: dict[str, list[int]]  # by worker, in the order of the schema's classes


def agree(workers: Workers, standardise: bool, given: Schema | None = None) -> Agreement:
    """`given` is the schema of a model that is trained further, which the workers' rows must fit."""
    profiles = dict(workers.measure(MeasureRequest("profile")))
    schema = given or _shared_form(profiles)
    if given is None and any(profile["fractions"] for profile in profiles.values()):
        raise FeduqError("The labels are not whole numbers or text, so they cannot be classes.")
    if max(profile["labels"] for profile in profiles.values()) > MOST_CLASSES:
        raise FeduqError(f"The labels have more than {MOST_CLASSES:,} classes, which is the limit.")
    wanted = standardise and given is None
    summaries = dict(workers.measure(MeasureRequest("summary", {"moments": wanted})))
    if given is None:
        schema = replace(schema, classes=shared_order(label for s in summaries.values() for label in s["labels"]))
    if len(schema.classes) < 2:
        raise FeduqError(f'All training rows have the label "{schema.classes[0]}". At least two classes are needed.')
    if wanted:
        schema = _standardised(schema, Moments.merge(s["moments"] for s in summaries.values()))
    counts = {name: _in_order(name, s, schema) for name, s in summaries.items()}
    return Agreement(schema, {name: profile["rows"] for name, profile in profiles.items()}, counts)


def _shared_form(profiles: dict[str, Statistic]) -> Schema:
    (first, model), *others = profiles.items()
    for name, profile in others:
        if profile["shape"] != model["shape"] or (profile["kind"] == "image") != (model["kind"] == "image"):
            raise FeduqError(
                f"The workers' rows differ in shape: {first} holds {describe(model['kind'], model['shape'])}, "
                f"but {name} holds {describe(profile['kind'], profile['shape'])}."
            )
    if any(profile["kind"] == "float" for profile in profiles.values()):
        return Schema("float", tuple(model["shape"]), "float32", ())
    dtype = np.result_type(*{profile["dtype"] for profile in profiles.values()})
    return Schema(model["kind"], tuple(model["shape"]), dtype.name, ())


def _standardised(schema: Schema, moments: Moments) -> Schema:
    std = moments.variance.sqrt()
    std = torch.where(std > 1e-12 * moments.mean.abs(), std, 1.0)  # a constant is only centred
    if schema.kind != "image":
        schema = replace(schema, kind="float", dtype="float32")
    return replace(schema, mean=tuple(moments.mean.tolist()), std=tuple(std.tolist()))


def _in_order(worker: str, summary: Statistic, schema: Schema) -> list[int]:
    at = places(summary["labels"], schema.classes)
    if unknown := [label for label, place in zip(summary["labels"], at, strict=True) if place < 0]:
        raise FeduqError(
            f"{worker} has labels that the model to start from does not know: {listing(unknown)}. "
            f"Its classes are {listing(schema.classes)}."
        )
    return np.bincount(at, summary["counts"], len(schema.classes)).astype(int).tolist()

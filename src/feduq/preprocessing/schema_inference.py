"""Agreeing on one schema from the workers' statistics, in two exchanges. No row is pooled."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import torch

from feduq.config.settings import DataSettings, Settings
from feduq.data.labels import Label, places, shared_order
from feduq.data.limits import check_limit
from feduq.errors import FeduqError, listing, warn
from feduq.federation.protocol import MeasureRequest, Statistic, Workers
from feduq.federation.sums import Moments
from feduq.preprocessing import site_difference_warnings
from feduq.preprocessing.column_types import Columns, check_some_are_left, choose_columns, make_features
from feduq.schema.schema import Schema, describe
from feduq.seeds import derive

Replies = dict[str, Statistic]


@dataclass(frozen=True)
class DataSummary:
    schema: Schema
    row_counts: dict[str, int]
    class_counts: dict[str, list[int]]  # by worker, in the order of the schema's classes
    fingerprint: int  # of all workers' names and targets
    dropped: dict[str, str]  # a table's columns, with the reason


def infer_schema(workers: Workers, settings: Settings, standardise: bool, given: Schema | None = None) -> DataSummary:
    """`given` is a declared schema, or that of a model that is trained further, which the workers' rows must fit."""
    profiles = dict(workers.measure(MeasureRequest("profile")))
    row_counts = {name: profile["rows"] for name, profile in profiles.items()}
    schema = given or shared_form(profiles, settings)
    regression = _is_regression(profiles, settings, given)
    columns = Columns()
    if given is None and schema.kind == "table":
        columns = choose_columns(profiles, settings)
        check_some_are_left(columns.kinds, columns)
    shape = list(schema.shape) if standardise and given is None else None
    arguments = {"regression": regression, "shape": shape, "kinds": columns.kinds, "min_rows": settings.min_rows}
    summaries = dict(workers.measure(MeasureRequest("summary", arguments)))
    typed_by_hand = schema.kind == "table" or any(profile["resizes"] for profile in profiles.values())
    if given is None:
        schema = _with_scale(schema, summaries) if regression else _with_classes(schema, summaries, typed_by_hand)
    if columns.kinds:
        features = make_features(columns, summaries, sum(row_counts.values()), settings.min_rows)
        check_some_are_left(features, columns)
        schema = replace(schema, features=features, shape=(sum(feature.width for feature in features),))
    elif shape:
        schema = _standardised(schema, Moments.merge(s["moments"] for s in summaries.values()))
    counts = {} if regression else {name: _in_order(name, s, schema) for name, s in summaries.items()}
    if typed_by_hand and settings.partition is None:
        _compare_sites(schema, columns, summaries, counts, settings)
    fingerprint = derive(*(f"{name} {profile['fingerprint']}" for name, profile in profiles.items()))
    return DataSummary(schema, row_counts, counts, fingerprint, columns.dropped)


def shared_form(profiles: Replies, settings: DataSettings) -> Schema:
    # Image files take the shape of the arrays among the workers, if there are any.
    first, model = min(profiles.items(), key=lambda item: item[1]["resizes"])
    for name, profile in profiles.items():
        numbers = {profile["kind"], model["kind"]} <= {"float", "integer"}
        if not (numbers or profile["kind"] == model["kind"]) or not (
            profile["resizes"] or profile["shape"] == model["shape"]
        ):
            raise FeduqError(
                f"The workers' rows differ in shape: {first} holds {describe(model['kind'], model['shape'])}, "
                f"but {name} holds {describe(profile['kind'], profile['shape'])}."
            )
    shape = tuple(model["shape"])
    if model["resizes"]:
        shape = tuple(np.max([profile["shape"] for profile in profiles.values()], 0).tolist())
    if settings.image_size and (model["kind"], *shape[1:]) != ("image", settings.image_size, settings.image_size):
        raise FeduqError(f"image_size resizes image files, but {first} holds {describe(model['kind'], shape)}.")
    if any(profile["kind"] == "float" for profile in profiles.values()):
        return Schema("float", shape, "float32")
    return Schema(model["kind"], shape, np.result_type(*{profile["dtype"] for profile in profiles.values()}).name)


def _is_regression(profiles: Replies, settings: DataSettings, given: Schema | None) -> bool:
    worded = [name for name, profile in profiles.items() if profile["words"]]
    most = max(profile["labels"] for profile in profiles.values())
    if given is not None:
        regression = given.regression
    elif settings.task is not None:
        regression = settings.task == "regression"
    else:
        said = {fact: any(profile[fact] for profile in profiles.values()) for fact in ("many", "fractions", "declared")}
        regression = not (worded or said["declared"]) and (said["many"] or said["fractions"])
    if regression and worded:
        raise FeduqError(f"Regression needs numbers to predict, but the targets at {worded[0]} are words.")
    if not regression:
        check_limit("classes", most, "The target", "For a quantity, pass --task regression.")
    return regression


def _with_scale(schema: Schema, summaries: Replies) -> Schema:
    moments = Moments.merge(summary["target"] for summary in summaries.values())
    mean, std = float(moments.mean), float(moments.variance.sqrt())
    if not std > 1e-12 * abs(mean):
        raise FeduqError(f"The target is {mean:g} in every training row, so there is nothing to learn.")
    return replace(schema, target_mean=mean, target_std=std)


def _with_classes(schema: Schema, summaries: Replies, any_case: bool) -> Schema:
    counts: Counter[Label] = Counter()
    for summary in summaries.values():
        for label, count in zip(summary["labels"], summary["counts"], strict=True):
            counts[label] += count
    spellings: dict[object, list[Label]] = {}
    for label, _ in counts.most_common():
        spellings.setdefault(str(label).casefold() if any_case else label, []).append(label)
    for same in spellings.values():
        if len({str(label) for label in same}) > 1:
            warn(f'The labels {listing(same)} differ only in case, and are all taken as "{same[0]}".')
    classes = shared_order(same[0] for same in spellings.values())
    check_limit("classes", len(classes), "The target", "For a quantity, pass --task regression.")
    if not classes:
        raise FeduqError("Every site withheld its labels, since none has enough rows. For a quantity, set task.")
    if len(classes) < 2:
        raise FeduqError(f'All training rows have the label "{classes[0]}". At least two classes are needed.')
    return replace(schema, classes=classes)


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
            f"{worker} has labels that the schema or the model to start from does not know: {listing(unknown)}. "
            f"Its classes are {listing(schema.classes)}."
        )
    return np.bincount(np.array(at, int), summary["counts"], len(schema.classes)).astype(int).tolist()


def _compare_sites(
    schema: Schema, columns: Columns, summaries: Replies, counts: dict[str, list[int]], settings: DataSettings
) -> None:
    if counts:
        site_difference_warnings.warn_of_labels(schema.classes, counts)
    if columns.kinds:
        site_difference_warnings.warn_of_categories(summaries)
        names = [name if kind == "number" else None for name, kind in columns.kinds.items() if kind != "category"]
        site_difference_warnings.warn_of_units(
            names, {site: summary["moments"].numpy() for site, summary in summaries.items()}
        )
    # A worker that is one patient or one machine is expected to have its own level of the target.
    if schema.regression and settings.worker_column is None:
        site_difference_warnings.warn_of_units(
            [settings.target], {site: s["target"].numpy() for site, s in summaries.items()}
        )

"""What a trained model knows of its own rows, as the reference that new rows are compared with."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from feduq.calibration.mahalanobis import Distance
from feduq.config.settings import parse_settings
from feduq.data.holdout import THRESHOLD_SHARE
from feduq.data.rows import Array
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import Feature
from feduq.errors import listing
from feduq.inference.trained_model import TrainedModel
from feduq.monitoring.two_sample_tests import LEAST_SIZE, Moments, Shares

EMPTY, UNSEEN, RARER = "(empty)", "(never seen in training)", "(rarer values)"
RARE_AT_SITE, UNDECLARED = "(rare at the site)", "(not in the schema)"
_MOST_INPUTS = 2048  # the distance adds further inputs onto these, and so has no moments of single ones

Parts = dict[str, Moments | Shares]  # the references for one thing, by what they describe


@dataclass(frozen=True)
class Reference:
    """The references for the flagged rows, the predictions and each column, and the checks that have none."""

    flagged: Parts
    predictions: Parts
    columns: dict[Feature, Parts]
    left_out: list[str]


def reference_of(model: TrainedModel) -> Reference:
    """Return all that the model can compare new rows with."""
    left_out: list[str] = []
    return Reference(_flagged(model, left_out), _predictions(model, left_out), _columns(model, left_out), left_out)


def _flagged(model: TrainedModel, left_out: list[str]) -> Parts:
    """Return the reference for the share of unfamiliar rows, or note in `left_out` why there is none.

    The true rate of false alarms is known only as well as the rows that set the threshold can tell it.
    """
    record = model.record
    if model.calibrated.calibration is None:
        left_out.append("Unfamiliar rows: the model has no thresholds. feduq calibrate sets them.")
        return {}
    share = _false_alarms(model)
    if rows := record.remarks.get("recalibrated_on"):
        rows *= 1 if model.schema.task.keeps_scores else THRESHOLD_SHARE  # as `calibrate_locally` divides them
    else:
        rows = sum(record.workers.values())
        rows *= 1 if model.posterior.cross else record.setup.holdout.share * THRESHOLD_SHARE
    return {"status": Shares(["familiar", "unfamiliar"], np.array([1 - share, share]), rows)}


def _false_alarms(model: TrainedModel) -> float:
    return parse_settings({"false_alarms": model.record.config.get("false_alarms")}).false_alarms


def _holds_units_out(model: TrainedModel) -> bool:
    """Return whether whole groups, workers or times never trained, so that neither side stands for all rows."""
    return (model.record.setup.holdout.by != "row" or "group" in model.record.config) and not model.posterior.cross


def _predictions(model: TrainedModel, left_out: list[str]) -> Parts:
    """Return the references for the predicted classes and numbers, or note in `left_out` why there are none."""
    record = model.record
    if (known := record.held_out.get("predictions")) is None:
        left_out.append("The mix of predictions: the model has no record of them on held-out rows.")
        return {}
    if record.config.keys() & {"group", "window"} or (_holds_units_out(model) and record.setup.holdout.by == "worker"):
        left_out.append("The mix of predictions: whole groups or stretches were held out, whose mix is largely chance.")
        return {}
    if _holds_units_out(model) and not record.site_columns and _latest_rows_differ(model):
        left_out.append("The mix of predictions: it was taken on the latest rows, which were unlike the earlier ones.")
        return {}
    parts: Parts = {}
    if counts := known.get("classes"):
        parts["label"] = Shares(list(counts), np.array([*counts.values()]) / known["rows"], known["rows"])
    if known.get("std"):
        parts["number"] = Moments(known["mean"], known["std"], known["rows"])
    if not parts:
        left_out.append("The mix of predictions: they hardly varied on the held-out rows.")
    return parts


def _latest_rows_differ(model: TrainedModel) -> bool:
    """Return whether a column of the held-out rows, such as the season, differed from all rows by more than chance."""
    share, rows = model.record.setup.holdout.share, sum(model.record.workers.values())
    if (inputs := _input_moments(model, rows * (1 - share))) is None:
        return False
    shifts = [0.0]  # of the training rows' means from all rows', in standard deviations
    for feature, place in column_places(model.schema.encoder).items():
        trained = _from_inputs(feature, inputs[:, place], rows).get("value")
        whole = _from_schema(feature, model, rows).get("value")
        if isinstance(trained, Moments) and isinstance(whole, Moments):
            shifts.append(abs(trained.mean - whole.mean) / whole.std)
        elif isinstance(trained, Shares) and isinstance(whole, Shares):
            shifts.append(np.abs(trained.shares - whole.shares).max() / 0.5)
    return bool(max(shifts) * (1 - share) / share > LEAST_SIZE + 2 / (share * rows) ** 0.5)


def column_places(encoder: Encoder) -> dict[Feature, slice]:
    """Return the columns that can be monitored, each with its place in the network's input."""
    if encoder.reads_table:
        return {feature: encoder.inputs_of[feature] for feature in encoder.table_features}
    mean, std = (np.resize(own, encoder.distance_inputs) for own in (encoder.mean, encoder.std))
    counts = bool((mean >= 0).all())  # as far as means can tell
    return {
        Feature(f"x[{at}]", "number", False, mean[at], std[at], nonnegative=counts): slice(at, at + 1)
        for at in range(len(mean))
    }


def _columns(model: TrainedModel, left_out: list[str]) -> dict[Feature, Parts]:
    """Return the references for each column that has any, and note in `left_out` what they lack."""
    encoder, record = model.schema.encoder, model.record
    places = column_places(encoder)
    if text := encoder.settings.get("text"):
        left_out.append(f"The text in {text}: it counts only toward unfamiliar rows and predictions.")
    elif not places:
        left_out.append(f"Columns: the model has no figures on single inputs of {encoder}.")
    if site := record.site_columns:
        columns = {own: _from_site(own, site["columns"][own.name], site["rows"]) for own in places}
    elif places and "epsilon" in record.config:
        left_out.append(
            "Columns: a model that was trained with epsilon holds no figures on its rows."
            + " They are checked only for undeclared categories, and for being empty or stuck." * encoder.reads_table
        )
        return {own: _from_declaration(own, _false_alarms(model)) for own in encoder.table_features}
    else:
        rows = max(1.0, sum(record.workers.values()) * (1 - record.setup.holdout.share))
        inputs = _input_moments(model, rows)
        columns = {
            own: _from_inputs(own, inputs[:, place], rows) if inputs is not None else _from_schema(own, model, rows)
            for own, place in places.items()
        }
        if _holds_units_out(model) or model.posterior.cross:  # a fold's few rows have more values evened out
            columns = {own: parts | _from_schema(own, model, rows) for own, parts in columns.items()}
        if any(own.usual for own in places):
            columns = {own: _with_ranges_known(parts) for own, parts in columns.items()}
    if dates := [own.name for own in columns if own.kind == "date"]:
        left_out.append(f"The dates in {listing(dates)}: only their gaps are compared, and not the dates themselves.")
    if unknown := [own.name for own, parts in columns.items() if own.kind != "date" and "value" not in parts]:
        left_out.append(f"The values of {listing(unknown)}: the model has no record of how they were spread.")
    if unknown := [own.name for own, parts in columns.items() if own.kind != "category" and "gaps" not in parts]:
        left_out.append(f"The gaps in {listing(unknown)}: the model has no record of how many there were.")
    return {own: parts for own, parts in columns.items() if parts}


def _input_moments(model: TrainedModel, rows: float) -> Array | None:
    """Return the mean and the mean square of the network's inputs over the training rows, [2, inputs], if known.

    The distance holds each class's mean, and the covariance about them, which was shrunk toward a sphere. Unlike the
    schema's scale, which may be declared or come from an earlier model, these are always the rows' own.
    """
    detector, inputs = model.calibrated.detector, model.schema.encoder.distance_inputs
    if detector is None or not 0 < inputs <= _MOST_INPUTS or detector.distances[0].class_rows is None:
        return None
    each = [_moments(own, inputs, rows) for own in detector.distances]  # with folds, a row is in all but one
    return np.asarray(np.average(each, 0, [max(1, own.rows) for own in detector.distances]))


def _moments(distance: Distance, inputs: int, rows: float) -> Array:
    assert distance.class_rows is not None
    of_classes = (replace(distance, means=own[None], class_rows=None) for own in distance.means)
    means, counts = torch.stack([own.mean_inputs(inputs) for own in of_classes]).numpy(), distance.class_rows.numpy()
    within = distance.input_variances(inputs, rows).numpy()
    return np.stack([np.average(means, 0, counts), within + np.average(means**2, 0, counts)])


def _from_inputs(feature: Feature, moments: Array, rows: float) -> Parts:
    """Return a column's references from the moments of its own inputs, [2, width]. A gap's value is stored as 0."""
    shares = np.where(moments[0] > 1e-9, moments[0], 0).clip(max=1)
    if feature.kind == "category":
        unseen = 1 - shares.sum()  # training rows can have such values where the schema was not inferred from them
        return {"value": Shares(_value_names(feature), np.append(shares, unseen if unseen > 1e-6 else 0), rows)}
    gaps = float(shares[-1]) if feature.missing else 0.0
    parts: Parts = {"gaps": _gaps(gaps, rows)}
    if feature.kind == "number" and (filled := rows * (1 - gaps)) >= 2:
        first, second = (moments[:, 0] / (1 - gaps)).tolist()
        mean, std = feature.mean + feature.std * first, feature.std * max(1e-12, second - first**2) ** 0.5
        limits = feature.mean - feature.limit * feature.std, feature.mean + feature.limit * feature.std
        parts["value"] = Moments(float(mean), float(std), filled, feature.usual, limits)
    return parts


def _from_schema(feature: Feature, model: TrainedModel, rows: float) -> Parts:
    """Return those of a column's references that its encoding holds, unless that was declared or inherited.

    They stand for all rows, the held-out ones included.
    """
    if any(map(model.record.names_path, ("schema", "start_from"))):
        return {}
    if feature.kind == "category":
        return {"value": Shares(_value_names(feature), np.append(feature.shares, 0), rows)} if feature.shares else {}
    parts: Parts = {"gaps": _gaps(sum(feature.shares), rows)} if feature.shares or not feature.missing else {}
    if feature.kind == "number" and feature.limit == Feature.limit:  # or else the scale leaves wild values out
        parts["value"] = Moments(
            float(feature.mean), float(feature.std), rows * (1 - sum(feature.shares)), feature.usual
        )
    return parts


def _from_declaration(feature: Feature, false_alarms: float) -> Parts:
    """Return the references for a column of which only the schema is known. Any share of gaps may be usual."""
    if feature.kind == "category":
        names = [*_value_names(feature)[:-1], UNDECLARED]
        return {"value": Shares(names, np.append(np.zeros(feature.width), false_alarms), 0, declared=True)}
    parts: Parts = {"gaps": replace(_gaps(1.0, 0), declared=True)}
    return parts | ({"value": Moments(feature.mean, feature.std, 0, declared=True)} if feature.kind == "number" else {})


def _with_ranges_known(parts: Parts) -> Parts:
    """Return a column's references for a model that looked for each number's usual range."""
    number = parts.get("value")
    return (
        parts | {"value": replace(number, mostly_one_value=not number.usual)} if isinstance(number, Moments) else parts
    )


def _from_site(feature: Feature, known: Mapping[str, Any], rows: int) -> Parts:
    """Return a column's references from the figures that `site_columns` gave on that many rows."""
    if feature.kind == "category":
        names, counts = _value_names(feature), known["counts"]
        kept = [at for at, count in enumerate(counts) if count is not None]
        places, shares = np.full(len(names), len(kept)), [counts[at] / rows for at in kept]
        places[kept], merged = np.arange(len(kept)), len(kept) < len(names)
        shares += [1 - sum(shares)] * merged
        return {"value": Shares([names[at] for at in kept] + [RARE_AT_SITE] * merged, np.array(shares), rows, places)}
    parts: Parts = {"gaps": _gaps(known["gaps"], rows)}
    if "mean" in known:
        parts["value"] = Moments(known["mean"], known["std"], rows * (1 - known["gaps"]), tuple(known["usual"]))
    return _with_ranges_known(parts)


def _value_names(feature: Feature) -> list[str]:
    return [*feature.categories, *[RARER] * feature.rare, *[EMPTY] * feature.missing, UNSEEN]


def _gaps(share: float, rows: float) -> Shares:
    return Shares(["filled", "empty"], np.array([1 - share, share]), rows)

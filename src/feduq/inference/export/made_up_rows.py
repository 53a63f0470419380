"""Rows on which an exported file is checked. A saved model holds none, so they are made up from its schema."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from feduq.data.rows import Array
from feduq.data.tables.column_names import is_digest, key
from feduq.data.tables.number_and_date_parsing import spelt_time
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import Feature, is_among
from feduq.inference.export.columns import InputColumn
from feduq.inference.trained_model import TrainedModel

_TABLE_ROWS, _OTHER_ROWS = 256, 32
_DAYS = (-25_000, 45_000)  # from 1901 to 2093


def made_up_rows(model: TrainedModel, columns: Mapping[str, InputColumn]) -> Any:
    """Return input for `predict`, from ordinary to odd. A table has gaps and unseen categories."""
    encoder, rng = model.schema.encoder, np.random.default_rng(0)
    return _table(model, encoder, columns, rng) if encoder.reads_table else encoder.example_rows(_OTHER_ROWS, rng)


def _table(
    model: TrainedModel, encoder: Encoder, columns: Mapping[str, InputColumn], rng: np.random.Generator
) -> pd.DataFrame:
    count = _OTHER_ROWS if encoder.pretrained else _TABLE_ROWS
    count += encoder.settings.get("window", 0)
    features, spread = {key(own.name): own for own in encoder.table_features}, 2 * rng.random(count)
    frame = {}
    for name, column in columns.items():
        feature = features.get(name, Feature(column.name, column.kind))
        values = pd.Series(_column(feature, spread, rng))
        for own in model.calibrated.subgroups:
            if key(own.column) == name and (edges := own.cuts or own.values):
                chosen = pd.Series(rng.choice(edges, count))
                chosen = chosen.astype(str) if column.kind == "category" else pd.to_numeric(chosen, errors="coerce")
                values = chosen if own.cuts and column.kind == "category" else values.mask(spread < 1, chosen)
        frame[column.name] = values.mask(rng.random(count) < 0.2 / len(columns))
    for name, own_values in encoder.example_columns(count, rng).items():
        frame[columns[key(name)].name if key(name) in columns else name] = pd.Series(own_values)
    return pd.DataFrame(frame)


def _column(feature: Feature, spread: Array, rng: np.random.Generator) -> Any:
    if feature.kind == "category":
        named = [name for name in feature.categories if not is_digest(name)]
        return rng.choice([*named * 8, "a new category"], len(spread))
    values = feature.mean + feature.std * spread * rng.normal(size=len(spread))
    if feature.part and feature.possible:  # the mean is that of the part, and so a day in 1970
        values += np.mean(feature.possible[0])
    values = np.where(is_among(values, feature.possible), values, values.round())  # or no row would have a code
    if feature.clock:
        return [*map(spelt_time, values)]
    return pd.to_datetime((values.clip(*_DAYS) * 86400).round(), unit="s") if feature.kind == "date" else values

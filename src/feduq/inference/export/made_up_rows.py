"""Rows on which an exported file is checked. A saved model holds none, so they are made up from its schema."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from feduq.data.rows import Array
from feduq.data.tables.column_names import is_digest, key
from feduq.encoders.fields import FieldsEncoder
from feduq.encoders.image import ImageEncoder
from feduq.encoders.pretrained_image import PretrainedImageEncoder
from feduq.encoders.table import Feature, TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder
from feduq.inference.export.columns import InputColumn
from feduq.inference.trained_model import TrainedModel

_TABLE_ROWS, _OTHER_ROWS = 256, 32
_WORDS = ("the", "a", "of", "and", "some", "very", "bread", "song", "goal", "question")
_DAYS = (-25_000, 45_000)  # from 1901 to 2093


def made_up_rows(model: TrainedModel, columns: Mapping[str, InputColumn]) -> Any:
    """Return input for `predict`, from ordinary to odd. A table has gaps and unseen categories."""
    encoder, rng = model.schema.encoder, np.random.default_rng(0)
    if isinstance(encoder, TableEncoder):
        return _table(model, encoder, columns, rng)
    if isinstance(encoder, ImageEncoder | PretrainedImageEncoder):
        channels, height, width = encoder.shape if isinstance(encoder, ImageEncoder) else (3, 32, 32)
        noise = rng.random((_OTHER_ROWS, height, width, channels)) * rng.random((_OTHER_ROWS, 1, 1, 1))
        return (256 * noise).astype(np.uint8)
    x = encoder.example(_OTHER_ROWS)
    if isinstance(encoder, FieldsEncoder):
        rows = np.empty(len(x), [(own.name, own.dtype, own.shape) for own in encoder.fields])
        parts = encoder.unpack(x)
        for own, values in zip(encoder.fields, parts.values() if isinstance(parts, dict) else parts, strict=True):
            rows[own.name] = values.numpy()
        return rows
    if not encoder.mean:  # the user's module may take only some values, and has taken these
        return x.numpy()
    shape = (-1,) + (1,) * (len(encoder.shape) - 1)
    return np.reshape(encoder.mean, shape) + np.reshape(encoder.std, shape) * rng.normal(size=x.shape)


def _table(
    model: TrainedModel, encoder: TableEncoder, columns: Mapping[str, InputColumn], rng: np.random.Generator
) -> pd.DataFrame:
    count = _OTHER_ROWS if encoder.pretrained else _TABLE_ROWS
    count += encoder.shape[1] if isinstance(encoder, WindowEncoder) else 0
    features, spread = {key(own.name): own for own in encoder.features}, 2 * rng.random(count)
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
    if isinstance(encoder, TextEncoder):
        frame[encoder.text.name] = pd.Series([" ".join(rng.choice(_WORDS, row % 9)) for row in range(count)])
    if isinstance(encoder, WindowEncoder):
        for name in encoder.series:
            own_column = columns.get(key(name))
            frame[own_column.name if own_column else name] = pd.Series(np.ones(count))
    return pd.DataFrame(frame)


def _column(feature: Feature, spread: Array, rng: np.random.Generator) -> Any:
    if feature.kind == "category":
        named = [name for name in feature.categories if not is_digest(name)]
        return rng.choice([*named * 8, "a new category"], len(spread))
    values = feature.mean + feature.std * spread * rng.normal(size=len(spread))
    return pd.to_datetime((values.clip(*_DAYS) * 86400).round(), unit="s") if feature.kind == "date" else values

"""The figures on a site's columns that a calibrated model keeps, as the reference for `monitor`.

A saved model is passed on. So, as in training, no figure singles out a value that fewer than `min_rows` rows have.
"""

import math
from typing import Any

import numpy as np

from feduq.data.rows import Array, Rows
from feduq.data.unusual_values import Bounds
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import FARTHEST, Feature
from feduq.monitoring.reference import column_places
from feduq.monitoring.sums import column_values

_TAIL = 0.025  # of the rows, on either side of the usual range
_WILD, _PASSES = 10.0, 30  # standard deviations at which the tests cut values off, and passes to find those
_LEAST_SPREAD = 1e-3  # of that in training, so that a constant column has a scale


def site_columns(encoder: Encoder, rows: Rows, min_rows: int) -> dict[str, Any]:
    """Return the number of rows and, by name, the figures on each of their columns, as JSON values."""
    columns = {
        feature.name: (_category if feature.kind == "category" else _number)(feature, values, min_rows)
        for feature, values in column_values(encoder, column_places(encoder), rows.x)
    }
    return {"rows": len(rows), "columns": columns}


def _category(feature: Feature, places: Array, min_rows: int) -> dict[str, Any]:
    """Count the rows of each value that the model knows, and last of all others together.

    If any value is rare, the rare and the absent ones all get None, so that they cannot be told apart.
    """
    counts = np.bincount(places, minlength=feature.width + 1).tolist()
    hide = any(0 < count < min_rows for count in counts)
    return {"counts": [None if hide and count < min_rows else count for count in counts]}


def _number(feature: Feature, values: Array, min_rows: int) -> dict[str, Any]:
    """Return the share of gaps and, for a number that enough rows have, its mean, spread and usual range."""
    filled = np.sort(values[~np.isnan(values)])
    figures: dict[str, Any] = {"gaps": 1 - len(filled) / len(values)}
    if feature.kind != "number" or len(filled) < 2 * min_rows:
        return figures
    filled = Bounds.of(filled[:, None], min_rows).coarsened(filled[:, None])[:, 0]
    filled = filled.clip(feature.mean - FARTHEST * feature.std, feature.mean + FARTHEST * feature.std)
    for _ in range(_PASSES):
        mean, std = float(filled.mean()), max(float(filled.std()), _LEAST_SPREAD * float(feature.std))
        filled = filled.clip(mean - _WILD * std, mean + _WILD * std)
    # The ends are moved inward to a grid, so that they are no single row's values.
    tail, step = max(min_rows, math.ceil(_TAIL * len(filled))), 2.0 ** math.floor(math.log2(std / 4))
    low, high = step * math.ceil(filled[tail - 1] / step), step * math.floor(filled[-tail] / step)
    return figures | {"mean": mean, "std": std, "usual": [low, high] if low < high else []}

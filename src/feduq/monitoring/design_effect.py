"""Allowing for the rows of one machine being alike, so that a few new machines do not count as thousands of rows."""

from dataclasses import replace

import numpy as np
import pandas as pd

from feduq.data.rows import Array, Index, Rows
from feduq.encoders.feature import feature_values
from feduq.inference.trained_model import TrainedModel
from feduq.monitoring.reference import Reference
from feduq.monitoring.two_sample_tests import Moments


def with_design_effects(reference: Reference, model: TrainedModel, rows: Rows) -> Reference:
    """Return the reference with each number's design effect in a whole log, if the model has `window` and `group`."""
    encoder = model.schema.encoder
    if "group" not in model.record.config or (machines := encoder.series_numbers(rows.x)) is None:
        return reference
    full, columns = encoder.complete(rows.x), dict(reference.columns)
    x, machines = rows.x[full], machines[full]
    for feature, parts in reference.columns.items():
        if isinstance(number := parts.get("value"), Moments):
            z = (feature_values(feature, x) - number.mean) / number.std
            effect = max(design_effect(z, machines), design_effect(z * z, machines))
            columns[feature] = parts | {"value": replace(number, design_effect=effect)}
    return replace(reference, columns=columns)


def design_effect(values: Array, clusters: Index) -> float:
    """Return the cluster-robust variance of the mean over that of independent rows (Kish), and at least 1."""
    known = pd.Series(values, clusters).dropna()
    if known.index.nunique() < 2 or not np.ptp(known):
        return 1.0
    errors = known - known.mean()
    totals = errors.groupby(level=0).sum()
    return max(1.0, float((totals**2).sum() / (errors**2).sum() * len(totals) / (len(totals) - 1)))

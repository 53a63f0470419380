"""Sums in a fixed grid of bins, from which curves are drawn without the rows."""

import numpy as np

from feduq.data.rows import Array

_EDGES = np.sinh(np.linspace(-4.5, 4.5, 360))  # bins of 0.025 near 0, which widen out to ±45


def binned(position: Array, **values: Array) -> dict[str, Array]:
    """Return the number of `rows` whose position lies in each bin, and the sum of each of their `values`."""
    at, count = np.searchsorted(_EDGES, position), len(_EDGES) + 1
    sums = {name: np.bincount(at, own, count).astype(float) for name, own in values.items()}
    return {"rows": np.bincount(at, minlength=count), **sums}


def merged(groups: int, rows: Array, *sums: Array) -> list[Array]:
    """Join neighbouring bins into at most that many groups with about equal numbers of rows. None is empty."""
    group = ((np.cumsum(rows) - rows / 2) * groups // max(1, rows.sum())).astype(int)
    used = np.bincount(group, rows) > 0
    return [np.bincount(group, part)[used] for part in (rows, *sums)]


def calibration_curve(rows: Array, predicted: Array, observed: Array) -> dict[str, list[float]]:
    """Return the mean prediction and the mean outcome in up to ten groups of at least about 30 rows."""
    rows, predicted, observed = merged(int(np.clip(rows.sum() // 30, 1, 10)), rows, predicted, observed)
    curve = {"rows": rows.astype(int), "predicted": predicted / rows, "observed": observed / rows}
    return {name: values.tolist() for name, values in curve.items()}

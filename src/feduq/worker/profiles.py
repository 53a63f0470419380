"""Statistics of a worker's raw rows, from which the schema is agreed."""

from collections.abc import Callable

import numpy as np
import torch

from feduq.data.labels import distinct
from feduq.data.rows import Rows
from feduq.data.schema import form, scaled_together
from feduq.federation.protocol import Statistic
from feduq.federation.sums import Moments

_CHUNK = 2**18  # values in float64 at a time


def profile(rows: Rows) -> Statistic:
    """The form of the rows, with no value in it."""
    kind, shape = form(rows.x)
    found = distinct(rows.labels)[0]
    return {
        "rows": len(rows),
        "kind": kind,
        "shape": list(shape),
        "dtype": rows.x.dtype.name,
        "labels": len(found),
        "fractions": any(isinstance(label, float) for label in found),
    }


def summary(rows: Rows, moments: bool) -> Statistic:
    labels, codes = distinct(rows.labels)
    return {
        "labels": labels,
        "counts": np.bincount(codes).tolist(),
        **({"moments": _moments(rows).pack()} if moments else {}),
    }


def _moments(rows: Rows) -> Moments:
    step = max(1, _CHUNK // int(np.prod(rows.x.shape[1:])))
    parts = (scaled_together(rows.x[start : start + step]) for start in range(0, len(rows), step))
    first, *rest = (Moments.of(torch.from_numpy(part.astype(np.float64))) for part in parts)
    return sum(rest, first)


RAW_STATISTICS: dict[str, Callable[..., Statistic]] = {"profile": profile, "summary": summary}

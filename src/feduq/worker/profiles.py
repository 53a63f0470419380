"""Statistics of a worker's raw rows, from which the schema is agreed."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from feduq.data.checksums import fingerprint
from feduq.data.image_files import ImageFiles
from feduq.data.labels import distinct, shared_order
from feduq.data.limits import LIMITS
from feduq.data.rows import Rows
from feduq.data.tables.table import Table
from feduq.federation.protocol import Statistic
from feduq.federation.sums import Moments
from feduq.schema.schema import as_given, form
from feduq.worker.table_profiles import column_profiles, column_summaries

_MOST_NUMBERED_CLASSES = 20
_CHUNK = 2**18  # values in float64 at a time


def outline(rows: Rows, classes: bool) -> Statistic:
    """What a private run takes as public: the rows' number and form, and the classes of what is no table."""
    named = classes and not isinstance(rows.x, Table)
    labels = distinct(rows.labels)[0] if named else []
    are_classes = len(labels) <= LIMITS["classes"] and not any(isinstance(label, float) for label in labels)
    # In the order of the rows, they would tell the first row's.
    return _form(rows) | {"labels": list(shared_order(labels)) if are_classes else []}


def _form(rows: Rows) -> Statistic:
    kind, shape, dtype = form(rows.x)
    return {
        "rows": len(rows),
        "kind": kind,
        "shape": list(shape),
        "dtype": dtype,
        "resizes": isinstance(rows.x, ImageFiles),
    }


def profile(rows: Rows) -> Statistic:
    """The form of the rows, with no value in it."""
    labels = distinct(rows.labels)[0]
    return _form(rows) | {
        "labels": len(labels),
        "fingerprint": fingerprint(rows),
        "fractions": any(isinstance(label, float) for label in labels),
        "words": any(isinstance(label, str | bool) for label in labels),
        "many": isinstance(rows.x, Table) and _many_numbers(rows, len(labels)),
        "declared": isinstance(rows.x, Table) and rows.labels.dtype == object and bool(rows.x.cells.settings.target),
        "columns": column_profiles(rows.x) if isinstance(rows.x, Table) else {},
    }


def summary(rows: Rows, regression: bool, shape: list[int] | None, kinds: dict[str, str], min_rows: int) -> Statistic:
    """The targets; and the moments of the input in `shape`, or the columns in `kinds`, if either is given."""
    result: Statistic = {}
    if regression:
        result["target"] = Moments.of(torch.from_numpy(rows.labels.astype(float))[:, None]).pack()
    else:
        result["labels"], codes = distinct(rows.labels)
        result["counts"] = np.bincount(codes).tolist()
    if kinds:
        result |= column_summaries(rows.x, kinds, min_rows)
    elif shape:
        step = max(1, _CHUNK // math.prod(shape))
        first, *rest = (_moments(rows.x[start : start + step], tuple(shape)) for start in range(0, len(rows), step))
        result["moments"] = sum(rest, first).pack()
    return result


def _many_numbers(rows: Rows, own: int) -> bool:
    """Whether a table's target has more whole numbers than classes would. A small worker goes by its whole file."""
    cells = rows.x.cells
    if cells.settings.target and not cells.settings.positive and own <= _MOST_NUMBERED_CLASSES:
        own = len(cells.column(cells.settings.target).words[0])
    return own > _MOST_NUMBERED_CLASSES


def _moments(part: Any, shape: tuple[int, ...]) -> Moments:
    """A column of features has its own scale, and so has a channel of an image."""
    x = part.load(shape) if isinstance(part, ImageFiles) else as_given(part)
    if form(x)[0] != "image" and len(shape) > 1:
        x = np.moveaxis(x, 1, -1).reshape(-1, shape[0]) if len(shape) == 3 else x.reshape(-1, 1)
    else:
        x = x.reshape(-1, shape[0])
    return Moments.of(torch.from_numpy(x.astype(np.float64)))


RAW_STATISTICS: dict[str, Callable[..., Statistic]] = {"outline": outline, "profile": profile, "summary": summary}

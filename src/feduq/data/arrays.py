"""Reading and checking data sets that come as arrays, tensors or .npz files."""

import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from feduq.data.rows import Array, Rows
from feduq.data.tensor_fields import has_fields, named_fields, structured
from feduq.errors import FeduqError, cause, listing

_CHUNK = 2**20  # values checked at a time


def read_npz(
    path: Path, group: str | None, owner: str | None, labels: Callable[[Mapping[str, Array], int], Array | None]
) -> Rows:
    """Read the array "x" of an .npz file. `group` and `owner` name the arrays of groups and of workers.

    If there is a "y", `labels` reads it, given the file and the number of rows.
    """
    if not zipfile.is_zipfile(path):
        raise FeduqError(
            f"{path} is not a whole .npz file: it is truncated, or a pickle or another format. "
            "Write it with numpy.savez(path, x=x, y=y)."
        )
    try:
        with np.load(path, allow_pickle=False) as file:
            keys = file.files
            arrays = {key: file[key] for key in ("x", group, owner) if key in keys}
            y = labels(file, len(np.atleast_1d(arrays["x"]))) if {"x", "y"} <= set(keys) else None
    except FeduqError:
        raise
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise FeduqError(
                f"{path} holds pickled objects, which feduq never loads. "
                "Save plain arrays, with text labels as y.astype(str)."
            ) from error
        raise FeduqError(f"{path} is damaged ({cause(error)}).") from error
    if "x" not in arrays:
        raise FeduqError(f'{path} has no array "x". It holds: {listing(keys) or "nothing"}.')
    return from_arrays(str(path), arrays["x"], y, arrays.get(group), arrays.get(owner))


def from_arrays(origin: str, x: Any, y: Any = None, groups: Any = None, owners: Any = None) -> Rows:
    """Check inputs [N, ...] and optional labels, groups and owners [N], and return them as a data set."""
    features = as_input(origin, x)
    y, groups, owners = (
        None if values is None else one_each(origin, name, values, len(features))
        for name, values in (("y", y), ("the group", groups), ("the worker", owners))
    )
    return Rows(origin, features, y, groups, owners, isinstance(x, torch.Tensor))


def as_input(origin: str, x: Any) -> Array:
    """Check an array or a tensor [N, ...], or a dict or a tuple of them, and return it as one array."""
    if isinstance(x, np.ndarray) and x.dtype.names:
        x = tuple(x[name] for name in x.dtype.names) if x.dtype.names[0] == "0" else {n: x[n] for n in x.dtype.names}
    if not has_fields(x):
        return check_features(origin, as_array(origin, "x", x))
    fields = {name: as_array(origin, name, own) for name, own in named_fields(x).items()}
    for name, own in fields.items():
        check_features(f"{origin}, {name}", own.reshape(len(own), -1) if own.ndim and own.size else own)
    return structured(origin, fields)


def as_array(origin: str, name: str, values: Any) -> Array:
    """Convert a tensor or anything like an array to numpy. `origin` and `name` are for the error message."""
    if isinstance(values, torch.Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise FeduqError(f"{origin}: the rows of {name} differ in shape. Pad them to one length.") from error


def check_features(origin: str, x: Array) -> Array:
    """Return `x` if it is an array [N, ...] of numbers that are finite in float32, and raise an error otherwise."""
    if x.dtype.kind not in "biuf":
        raise FeduqError(f"{origin}: x must be a dense array of numbers, but it holds {x.dtype}.")
    if x.ndim < 2 or 0 in x.shape[1:]:
        raise FeduqError(
            f"{origin}: x has shape {x.shape}, but it needs rows and features. "
            "Use x[None] for a single row, or x[:, None] for a single feature."
        )
    if x.dtype == np.uint8 and x.ndim == 4 and x.shape[1] in (1, 3) and x.shape[3] > 4:
        raise FeduqError(
            f"{origin}: uint8 images must be N×H×W×C, but {x.shape} looks like N×C×H×W. "
            "Move the channels last, or pass floats."
        )
    if x.dtype.kind == "f" and len(x):
        largest, step = np.finfo(np.float32).max, max(1, _CHUNK // x[0].size)
        for start in range(0, len(x), step):
            part = x[start : start + step]
            if not -largest <= part.min() <= part.max() <= largest:
                row, *rest = np.argwhere(~(np.abs(part) <= largest))[0].tolist()
                value = part[(row, *rest)]
                raise FeduqError(
                    f"{origin}: x{[start + row, *rest]} is {'NaN' if np.isnan(value) else value}, but every "
                    "value must be a finite float32. Fill it in, or remove the row."
                )
    return x


def one_each(origin: str, name: str, given: Any, rows: int) -> Array:
    """Return `given` as an array [rows], and refuse it unless it has exactly one value for each row."""
    values = as_array(origin, name, given)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1:
        why = f" {_unsupported_target(values)}" if name == "y" and values.ndim else ""
        raise FeduqError(f"{origin}: {name} has shape {values.shape}, but it needs one value for each row.{why}")
    if len(values) != rows:
        raise FeduqError(f"{origin}: x has {rows:,} rows, but {name} has {len(values):,}.")
    missing = ~np.isfinite(values) if values.dtype.kind == "f" else pd.isna(values)
    if missing.any():
        raise FeduqError(f"{origin}: {name} is NaN, infinite or missing in row {missing.argmax()}.")
    return np.char.decode(values, errors="replace") if values.dtype.kind == "S" else values


def _unsupported_target(y: Array) -> str:
    """Say what kind of target has several values for a row, [N, ...], and what to do."""
    if y.ndim > 2:
        return "This is a mask, with a label for each position. feduq does not support segmentation."
    if y.dtype.kind in "biuf" and np.isin(y, (0, 1)).all():
        if (y.sum(1) == 1).all():
            return "Turn one-hot labels into y.argmax(1)."
        return "feduq does not support several labels for a row (multi-label). Fit one model for each label."
    if y.dtype.kind == "f" and y.min() >= 0 and np.allclose(y.sum(1), 1, atol=1e-3):
        return "These are soft labels, which feduq does not support. y.argmax(1) gives the likeliest class."
    return "feduq does not support several targets for a row, or one for each token. Fit one model for each target."

"""Inputs that are a dict or a tuple of tensors, such as token ids with their mask.

They are held as one structured array [N] with a field for each tensor, which can be indexed like any other input.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from feduq.data.rows import Array
from feduq.errors import FeduqError

LABEL_KEYS = ("labels", "label")  # as Hugging Face names them


def has_fields(x: Any) -> bool:
    """Whether this is a dict of inputs, or a tuple of arrays or tensors."""
    if isinstance(x, Mapping):
        return bool(x)
    return isinstance(x, tuple) and bool(x) and all(isinstance(own, np.ndarray | Tensor) for own in x)


def named_fields(x: Mapping[Any, Any] | Sequence[Any]) -> dict[str, Any]:
    """Return the parts of a dict or a tuple by name. Those of a tuple are named 0, 1 and so on."""
    if isinstance(x, Mapping) and (odd := [name for name in x if not (isinstance(name, str) and name.isidentifier())]):
        raise FeduqError(f"The keys of an input must be names that a function's argument could have, not {odd[0]!r}.")
    return dict(x) if isinstance(x, Mapping) else {str(at): own for at, own in enumerate(x)}


def without_labels(x: Mapping[str, Any]) -> tuple[dict[str, Any], Any]:
    """Split a dict into the inputs and the labels, which are None if it has none."""
    labels = next((x[name] for name in LABEL_KEYS if name in x), None)
    return {name: own for name, own in x.items() if name not in LABEL_KEYS}, labels


def structured(origin: str, fields: Mapping[str, Array]) -> Array:
    """Join arrays [N, ...] into one structured array [N]. Its numbers are int64, float32 or booleans."""
    if len({own.shape[:1] for own in fields.values()}) != 1 or any(own.ndim == 0 for own in fields.values()):
        shapes = ", ".join(f"{name} has {own.shape}" for name, own in fields.items())
        raise FeduqError(f"{origin}: the parts of x need one entry for each row, but {shapes}.")
    kinds = {"f": "f4", "b": "?"}
    # A dict's order does not count, and a tuple's does.
    names = sorted(fields, key=lambda name: (int(name), "") if name.isdecimal() else (0, name))
    dtype = [(name, kinds.get(fields[name].dtype.kind, "i8"), fields[name].shape[1:]) for name in names]
    result = np.empty(len(fields[names[0]]), dtype)
    for name in names:
        result[name] = fields[name]
    return result

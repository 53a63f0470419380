"""Reading a map-style torch Dataset. Its items are fetched batch by batch, so that random transforms stay random."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, TensorDataset

from feduq.data.arrays import as_array, as_input, from_arrays, one_each
from feduq.data.rows import Array, Index, Rows, RowSelection
from feduq.data.tensor_fields import has_fields, named_fields, structured, without_labels
from feduq.errors import FeduqError, warn


@dataclass(frozen=True)
class DatasetRows(RowSelection):
    """A selection of a Dataset's items, which are fetched anew at every use."""

    origin: str
    dataset: Any
    rows: Index
    example: Array  # the first item's input, [1, ...]
    count: int = 1  # of the leading entries of an item that are its input

    def as_given(self) -> Array:
        """Fetch and check the inputs of the selected items, [N, ...]."""
        x = np.empty((len(self), *self.example.shape[1:]), self.example.dtype)
        for place, row in enumerate(self.rows.tolist()):
            x[place] = _checked(self.origin, row, _parts(self.dataset[row], self.count)[0], self.example)
        return x


def read_dataset(origin: str, dataset: Any, labelled: bool) -> Rows:
    """Read a Dataset whose items are x or (x, y), or a dict. If it is `labelled`, one pass collects the labels."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise FeduqError(f"{origin} must be a map-style Dataset with a length above 0, whose items are (x, y).")
    count = _input_count(dataset[0], labelled)
    if type(dataset) is TensorDataset:
        return from_arrays(origin, *_parts(dataset.tensors, count))
    first, label = _parts(dataset[0], count)
    example, y = as_input(origin, _one_row(origin, first)), None
    if labelled and label is not None:
        if not np.array_equal(example, as_input(origin, _one_row(origin, _parts(dataset[0], count)[0]))):
            warn(f"{origin} changes its items at random. Calibration and tests see them so too; augment spares those.")
        labels = []
        for row in range(len(dataset)):
            x, label = _parts(dataset[row], count)
            _checked(origin, row, x, example)
            labels.append(as_array(origin, "y", label))
        y = one_each(origin, "y", labels, len(labels))
    x = DatasetRows(origin, dataset, np.arange(len(dataset)), example, count)
    return Rows(origin, x, y, tensors=not example.dtype.names)


def _input_count(item: Any, labelled: bool) -> int:
    """Return how many leading entries of an item are its input: those before the first single value, or else one."""
    if not isinstance(item, tuple | list) or not has_fields(tuple(item[:1])):
        return 1
    labels = (at for at, own in enumerate(item) if at and np.prod(np.shape(own)) == 1)
    return next(labels, 1 if labelled else len(item))


def _parts(item: Any, count: int) -> tuple[Any, Any]:
    """Split an item into its input and its label, which is None if it has none."""
    if isinstance(item, Mapping):
        return without_labels(item)
    if not isinstance(item, tuple | list):
        return item, None
    return item[0] if count == 1 else tuple(item[:count]), item[count] if len(item) > count else None


def _one_row(origin: str, given: Any) -> Array:
    """Return an item's input as an array of one row."""
    if has_fields(given):
        return structured(
            origin, {name: _numbers(origin, name, own)[None] for name, own in named_fields(given).items()}
        )
    return as_array(origin, "x", given)[None]


def _numbers(origin: str, name: str, given: Any) -> Array:
    if (values := as_array(origin, name, given)).dtype.kind not in "biuf":
        raise FeduqError(f'{origin}: "{name}" holds no numbers. Leave it out of the items.')
    return values


def _checked(origin: str, row: int, given: Any, example: Array) -> Array:
    x = _one_row(origin, given)
    if x.shape != example.shape or x.dtype.fields != example.dtype.fields:
        got, wanted = (own.dtype.descr if own.dtype.names else own.shape[1:] for own in (x, example))
        raise FeduqError(f"{origin}: item {row} has shape {got}, but item 0 has {wanted}. Pad them to one length.")
    if not all(np.isfinite(own).all() for own in ([x[name] for name in x.dtype.names] if x.dtype.names else [x])):
        raise FeduqError(f"{origin}: item {row} holds NaN or infinity.")
    return x[0]


def example_array(x: Any) -> Array | None:
    """Return an array with the dtype and row shape of `x` if that is an array or a Dataset, or else None."""
    return x.example if isinstance(x, DatasetRows) else x if isinstance(x, np.ndarray) else None

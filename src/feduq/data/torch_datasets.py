"""Reading a map-style torch Dataset. Its items are fetched batch by batch, so that random transforms stay random."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, TensorDataset

from feduq.data.arrays import as_array, check_features, from_arrays, one_each
from feduq.data.rows import Array, Index, Rows, RowSelection
from feduq.errors import FeduqError, warn


@dataclass(frozen=True)
class DatasetRows(RowSelection):
    """A selection of a Dataset's items, which are fetched anew at every use."""

    origin: str
    dataset: Any
    rows: Index
    example: Array  # the first item's input, [1, ...]

    def as_given(self) -> Array:
        """Fetch and check the inputs of the selected items, [N, ...]."""
        x = np.empty((len(self), *self.example.shape[1:]), self.example.dtype)
        for place, row in enumerate(self.rows.tolist()):
            x[place] = _checked(self.origin, row, _parts(self.dataset[row])[0], self.example)
        return x


def read_dataset(origin: str, dataset: Any, labelled: bool) -> Rows:
    """Read a Dataset whose items are x or (x, y). If it is `labelled`, one pass collects the labels."""
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__") or not len(dataset):
        raise FeduqError(f"{origin} must be a map-style Dataset with a length above 0, whose items are (x, y).")
    if type(dataset) is TensorDataset:
        return from_arrays(origin, *dataset.tensors[:2])
    first, label = _parts(dataset[0])
    example = check_features(origin, as_array(origin, "x", first)[None])
    y = None
    if labelled and label is not None:
        if not np.array_equal(example[0], as_array(origin, "x", _parts(dataset[0])[0])):
            warn(f"{origin} changes its items at random. Calibration and tests see them so too; augment spares those.")
        labels = []
        for row in range(len(dataset)):
            x, label = _parts(dataset[row])
            _checked(origin, row, x, example)
            labels.append(as_array(origin, "y", label))
        y = one_each(origin, "y", labels, len(labels))
    return Rows(origin, DatasetRows(origin, dataset, np.arange(len(dataset)), example), y, tensors=True)


def _parts(item: Any) -> tuple[Any, Any]:
    """Split an item into its input and its label, which is None if it has none."""
    return (item[0], item[1] if len(item) > 1 else None) if isinstance(item, tuple | list) else (item, None)


def _checked(origin: str, row: int, given: Any, example: Array) -> Array:
    x = as_array(origin, "x", given)
    if x.shape != example.shape[1:]:
        raise FeduqError(f"{origin}: item {row} has shape {x.shape}, but item 0 has {example.shape[1:]}.")
    if not np.isfinite(x).all():
        raise FeduqError(f"{origin}: item {row} holds NaN or infinity.")
    return x


def example_array(x: Any) -> Array | None:
    """Return an array with the dtype and row shape of `x` if that is an array or a Dataset, or else None."""
    return x.example if isinstance(x, DatasetRows) else x if isinstance(x, np.ndarray) else None

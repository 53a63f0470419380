"""The types that hold a data set as it was read, before any encoding."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]
Index = NDArray[np.int64]


def concatenate_labels(parts: list[Array]) -> Array:
    """Join arrays of labels or groups end to end. numpy alone would turn numbers beside text into text."""
    return np.concatenate(parts, dtype=object if len({part.dtype.kind for part in parts}) > 1 else None)


class Dealt(NamedTuple):
    """The data set that a simulation dealt some rows from."""

    whole: "Rows"
    places: Index  # of the rows in it
    keys: dict[Any, Array]  # of all its rows, which the workers share once `row_keys` has found them


@dataclass(frozen=True)
class Rows:
    """A data set of N rows: the inputs `x` and, where it has them, labels, groups and owners of shape [N]."""

    origin: str  # what messages call it
    x: Any  # an array, or a Table, ImageFiles, DatasetRows or Chain: each has a length and takes an index
    y: Array | None = None
    groups: Array | None = None
    owners: Array | None = None  # the worker that each row belongs to, where a column tells
    tensors: bool = False  # the user gave tensors, so their own functions get tensors back
    dealt: Dealt | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def labels(self) -> Array:
        """The labels `y`, for a caller that knows the rows to have them."""
        assert self.y is not None, "the readers refuse rows without labels wherever labels are needed"
        return self.y

    def take(self, index: Index) -> "Rows":
        """Return the rows at these indices."""
        y, groups, owners = (None if values is None else values[index] for values in (self.y, self.groups, self.owners))
        dealt = self.dealt and self.dealt._replace(places=self.dealt.places[index])
        return replace(self, dealt=dealt, x=self.x[index], y=y, groups=groups, owners=owners)

    @staticmethod
    def join(origin: str, parts: "list[Rows]") -> "Rows":
        """Join labelled data sets end to end, without copying their inputs. Groups and owners are not kept."""
        x = Chain([part.x for part in parts], np.arange(sum(map(len, parts))))
        return Rows(origin, x, concatenate_labels([part.labels for part in parts]), tensors=parts[0].tensors)


class RowSelection:
    """A mixin for a dataclass that stands for some rows of an input. Indexing it selects fewer, and copies no input."""

    rows: Index  # the chosen rows' positions in the whole input

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, rows=self.rows[index])  # type: ignore[type-var]


@dataclass(frozen=True)
class Chain(RowSelection):
    """The inputs of several data sets, indexed as if they were joined end to end, but not copied."""

    sets: list[Any]
    rows: Index

    def parts(self) -> list[Any]:
        """Return the selected rows in their order, as consecutive parts that each come from one data set."""
        starts = np.cumsum([0, *map(len, self.sets)])
        owner = np.searchsorted(starts, self.rows, "right") - 1
        runs = np.split(np.arange(len(self)), np.flatnonzero(np.diff(owner)) + 1)
        return [self.sets[owner[run[0]]][self.rows[run] - starts[owner[run[0]]]] for run in runs if len(run)]


def parts_of(x: Any) -> list[Any]:
    """Return the rows of any input in their order, as parts that each come from one data set."""
    return x.parts() if isinstance(x, Chain) else [x]


def as_given(x: Any) -> Any:
    """Return the rows of any input as an array or a DataFrame, for the user's own functions."""
    if isinstance(x, Chain):
        parts = [as_given(part) for part in x.parts()]
        return pd.concat(parts) if isinstance(parts[0], pd.DataFrame) else np.concatenate(parts)
    return np.array(x) if isinstance(x, np.ndarray) else x.as_given()

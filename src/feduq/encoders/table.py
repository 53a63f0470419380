"""The encoder for tables. A category is stored as one number, and becomes one-hot only for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import category, digest
from feduq.data.tables.table import Table
from feduq.encoders.encoder import Encoder
from feduq.errors import warn

_FARTHEST = 1e6  # standard deviations: absurd enough, and far from overflowing float32


@dataclass(frozen=True)
class Feature:
    """One input column of a table, with what was learnt or declared about it."""

    name: str
    kind: Literal["number", "date", "category"]
    missing: bool = False  # training saw missing cells, which get an input of their own
    mean: float = 0.0
    std: float = 1.0
    categories: tuple[str, ...] = ()  # by name, or by digest where no worker had enough rows to tell it
    rare: bool = False  # training saw rarer categories, which share one input
    # These do not change the encoding, and so stay out of the repr by which a checkpoint knows a schema.
    nonnegative: bool = field(default=False, repr=False)  # training saw no number below 0
    lone_gap: bool = field(default=False, repr=False)  # just one row had a missing cell
    lone_category: bool = field(default=False, repr=False)  # just one row had a rarer category

    @property
    def width(self) -> int:
        """How many of the network's inputs the column takes."""
        return self.missing + (len(self.categories) + self.rare if self.kind == "category" else 1)

    @cached_property
    def places(self) -> dict[str, int]:
        """Each category's index among the column's inputs."""
        return {name: place for place, name in enumerate(self.categories)}


@dataclass(frozen=True)
class TableEncoder(Encoder):
    """Encodes tables.

    A network gets each number or date, standardised and with its indicator for missing, and then the one-hot
    categories.
    """

    kind: Literal["table"]
    features: tuple[Feature, ...] = ()

    @classmethod
    def of(cls, x: Any) -> Self | None:
        return cls.with_features(()) if isinstance(x, Table) else None

    @classmethod
    def with_features(cls, features: Sequence[Feature]) -> Self:
        """Return the encoder for these columns."""
        return cls("table", (sum(feature.width for feature in features),), "float32", features=tuple(features))

    def __str__(self) -> str:
        return "rows of a table"

    def accepts(self, x: Any) -> bool:
        return isinstance(x, Table)

    def check_values(self, x: Table) -> None:
        for feature in self.features:
            if (novel := novel_cells(feature, x).any(1)).any():
                cell = x.cells.column(feature.name).cell(int(x.rows[novel.argmax()]))
                warn(f"{cell} is unlike any value of that column in training.")

    def store(self, x: Table) -> Tensor:
        """Return the inputs of the numbers and dates, followed by one value for each categorical column.

        That value is the category's index in the network's input, or -1 if it has none.
        """
        place = offset = sum(feature.width for feature in self._numeric)
        result, at = np.empty((place + len(self._categorical), len(x)), np.float32), 0
        for feature in self._numeric:
            values = (feature_values(feature, x) - feature.mean) / feature.std
            absent = np.isnan(values)
            result[at] = np.where(absent, 0, values.clip(-_FARTHEST, _FARTHEST))
            result[at + 1 : at + feature.width] = absent
            at += feature.width
        for at, feature in enumerate(self._categorical, offset):
            rare = len(feature.categories) if feature.rare else -1
            slots = _slots(feature, x, rare)
            result[at] = np.where(slots < 0, -1, place + slots)
            place += feature.width
        return torch.from_numpy(np.ascontiguousarray(result.T))

    def numbers(self, x: Table) -> Array:
        values = [feature_values(feature, x) for feature in self._numeric]
        return np.reshape(values, (self.channels, len(x))).T

    def feed(self, stored: Tensor) -> Tensor:
        if not (count := len(self._categorical)):
            return stored
        numbers, places = stored[:, :-count], stored[:, -count:].long()
        result = F.pad(numbers, (0, self.shape[0] - numbers.shape[1]))
        return result.scatter_add_(1, places.clamp(min=0), (places >= 0).to(stored.dtype))

    def novel(self, x: Table) -> Array:
        found = np.zeros((len(x), 2), bool)
        for feature in self.features:
            if may_be_novel(feature, x):
                found |= novel_cells(feature, x)
        return found

    def attack_step(self) -> Tensor:
        steps = [float(place == 0) for feature in self._numeric for place in range(feature.width)]
        return F.pad(torch.tensor(steps), (0, self.shape[0] - len(steps)))

    def warn_of_shifts(self, x: Table) -> None:
        for feature in self.features:
            if feature.kind != "number":
                continue
            values = feature_values(feature, x)
            offsets = values[~np.isnan(values)] - feature.mean
            if len(offsets) >= 20 and min(abs(np.median(offsets)), abs(offsets.mean())) > 2 * feature.std:
                usual = f"its mean in training, {feature.mean:.4g}"
                warn(f'{x.cells.origin}: "{feature.name}" lies far from {usual}. Is it in another unit?')

    @property
    def channels(self) -> int:
        return len(self._numeric)

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def distance_inputs(self) -> int:
        return self.shape[0]

    @cached_property
    def inputs_of(self) -> dict[Feature, slice]:
        """Each column's place in the network's input."""
        ordered = self._numeric + self._categorical
        ends = np.cumsum([feature.width for feature in ordered]).tolist()
        return {feature: slice(end - feature.width, end) for feature, end in zip(ordered, ends, strict=True)}

    @cached_property
    def _numeric(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind != "category"]

    @cached_property
    def _categorical(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == "category"]


def feature_values(feature: Feature, table: Table) -> Array:
    """Return a column of numbers or dates, [N], with NaN for a missing cell."""
    column = table.cells.column(feature.name)
    name = column.name
    advice = f'Correct it, pass --missing "{name}:WORD" if it means missing, or train with --ignore or --categorical.'
    return column.values("date" if feature.kind == "date" else "number", table.rows, advice)


def may_be_novel(feature: Feature, table: Table) -> bool:
    """Return whether `novel_cells` can find any. It is quick, where many workers share a file."""
    return feature.kind == "category" or (
        not feature.missing and table.cells.column(feature.name).remembered(_has_gaps)
    )


def _has_gaps(column: Column) -> bool:
    return bool(column.void.any())


def novel_cells(feature: Feature, table: Table) -> Array:
    """Return a mask [N, 2] of the rows whose missing cell, and whose category, the feature has no input for."""
    if feature.kind != "category":
        return (np.isnan(feature_values(feature, table)) & (not feature.missing))[:, None] & [True, False]
    blank = table.cells.column(feature.name).blank[table.rows]
    return (_slots(feature, table, 0 if feature.rare else -1) < 0)[:, None] & np.column_stack([blank, ~blank])


def _slots(feature: Feature, table: Table, rare: int) -> Index:
    """Return each row's index among the feature's own inputs, [N], or -1 for none. An unlisted category gets `rare`."""
    words, codes = table.cells.column(feature.name).words
    present, inverse = np.unique(codes[table.rows], return_inverse=True)
    names, places = (None if code < 0 else category(words[code]) for code in present), feature.places
    absent = feature.width - 1 if feature.missing else -1
    slots = [absent if name is None else places.get(name, places.get(digest(name), rare)) for name in names]
    return np.array(slots, np.int64)[inverse]

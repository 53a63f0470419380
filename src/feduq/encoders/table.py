"""Columns as a network's input. A category is stored as one number, and spread out only for a batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Column, Quantity
from feduq.data.tables.column_names import digest
from feduq.data.tables.table import Table
from feduq.errors import warn

_FARTHEST = 1e6  # standard deviations: absurd enough, and far from overflowing float32


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "date", "category"]
    missing: bool = False  # training saw missing cells, which get an input of their own
    mean: float = 0.0
    std: float = 1.0
    categories: tuple[str, ...] = ()  # by name, or by digest where no worker had enough rows to tell it
    rare: bool = False  # training saw rarer categories, which share one input

    @property
    def width(self) -> int:
        return self.missing + (len(self.categories) + self.rare if self.kind == "category" else 1)

    @cached_property
    def places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.categories)}


def category(word: object) -> str:
    return str(word).casefold()


def quantities(column: Column, quantity: Quantity, rows: Index) -> Array:
    name = column.name
    advice = f'Correct it, pass --missing "{name}:WORD" if it means missing, or train with --ignore or --categorical.'
    return column.values(quantity, rows, advice)


def check_columns(features: Sequence[Feature], table: Table) -> None:
    """Refuse what cannot be encoded, and warn of what training never saw."""
    for feature in features:
        column = table.cells.column(feature.name)
        if (novel := _novel(feature, column, table.rows)).any():
            warn(f"{column.cell(int(table.rows[novel.argmax()]))} is unlike any value of that column in training.")


def novel_rows(features: Sequence[Feature], table: Table) -> Array:
    """The rows with a category, or a missing cell, for which the network has no input."""
    return np.any([_novel(feature, table.cells.column(feature.name), table.rows) for feature in features], 0)


def warn_of_shifts(features: Sequence[Feature], table: Table) -> None:
    for feature in features:
        if feature.kind == "number":
            values = quantities(table.cells.column(feature.name), "number", table.rows)
            values = values[~np.isnan(values)]
            if len(values) >= 20 and abs(np.median(values) - feature.mean) > 2 * feature.std < abs(
                values.mean() - feature.mean
            ):
                usual = f"its mean in training, {feature.mean:.4g}"
                warn(f'{table.cells.origin}: "{feature.name}" lies far from {usual}. Is it in another unit?')


def _novel(feature: Feature, column: Column, rows: Index) -> Array:
    if feature.kind == "category":
        return _slots(feature, column, rows, 0 if feature.rare else -1) < 0
    return np.isnan(quantities(column, feature.kind, rows)) & (not feature.missing)


def stored(features: Sequence[Feature], table: Table) -> Array:
    """[N, ...] float32: each quantity and its mark for missing, and then each category's place in the input."""
    plain = [feature for feature in features if feature.kind != "category"]
    spread = [feature for feature in features if feature.kind == "category"]
    place = offset = sum(feature.width for feature in plain)
    result = np.empty((place + len(spread), len(table)), np.float32)
    at = 0
    for feature in plain:
        assert feature.kind != "category"
        values = (quantities(table.cells.column(feature.name), feature.kind, table.rows) - feature.mean) / feature.std
        absent = np.isnan(values)
        result[at] = np.where(absent, 0, values.clip(-_FARTHEST, _FARTHEST))
        result[at + 1 : at + feature.width] = absent
        at += feature.width
    for at, feature in enumerate(spread, offset):
        slots = _slots(
            feature, table.cells.column(feature.name), table.rows, len(feature.categories) if feature.rare else -1
        )
        result[at] = np.where(slots < 0, -1, place + slots)
        place += feature.width
    return result.T


def spread_out(values: Tensor, categorical: int, width: int) -> Tensor:
    if not categorical:
        return values
    plain, places = values[:, :-categorical], values[:, -categorical:].long()
    result = torch.cat([plain, values.new_zeros(len(values), width - plain.shape[1])], 1)
    return result.scatter_add_(1, places.clamp(min=0), (places >= 0).to(values.dtype))


def _slots(feature: Feature, column: Column, rows: Index, rare: int) -> Index:
    """Each row's input among the feature's own, or -1 for none."""
    words, codes = column.words
    present, inverse = np.unique(codes[rows], return_inverse=True)
    names, places = (None if code < 0 else category(words[code]) for code in present), feature.places
    absent = feature.width - 1 if feature.missing else -1
    slots = [absent if name is None else places.get(name, places.get(digest(name), rare)) for name in names]
    return np.array(slots, np.int64)[inverse]

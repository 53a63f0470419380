"""The encoder for tables. A category is stored as one number, and becomes one-hot only for a batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.data.rows import Array
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import (
    FARTHEST,
    Feature,
    category_slots,
    feature_values,
    is_among,
    may_be_novel,
    novel_cells,
    shown,
)
from feduq.encoders.piecewise_linear import PiecewiseLinear
from feduq.encoders.terms import Term, table_terms, table_values
from feduq.errors import warn

_MIDDLES: tuple[Callable[[Array], Any], ...] = (np.mean, np.median)
_MANY_IMPOSSIBLE = 0.1  # of a column's values, which puts the others in doubt too


@dataclass(frozen=True)
class TableEncoder(Encoder):
    """Encodes tables.

    A network gets each number or date, standardised and with its parts and its indicator for missing, and then the
    one-hot categories. If the encoder is `binned`, its module also gets the numbers' bins.
    """

    kind: Literal["table"]
    features: tuple[Feature, ...] = ()
    binned: bool = False

    reads_table = True

    @classmethod
    def of(cls, x: Any) -> Self | None:
        return cls.with_features(()) if isinstance(x, Table) else None

    @classmethod
    def with_features(cls, features: Sequence[Feature], binned: bool = False) -> Self:
        """Return the encoder for these columns."""
        shape = (sum(feature.width for feature in features),)
        return cls("table", shape, "float32", features=tuple(features), binned=binned)

    def without_bins(self) -> Self:
        def plain(own: Feature) -> Feature:  # the time has its parts without bins too
            return replace(own, edges=(), parts=tuple(map(plain, own.parts)) if own.part else ())

        return self.with_features([*map(plain, self.features)])

    def with_revised(self, features: Sequence[Feature]) -> Self:
        revised = {own.name: own for own in features}
        return replace(self, features=tuple(revised.get(own.name, own) for own in self.features))

    def __str__(self) -> str:
        return "rows of a table"

    def accepts(self, x: Any) -> bool:
        return isinstance(x, Table)

    def check_values(self, x: Table) -> None:
        for feature in self.features:
            if feature.optional and key(feature.name) not in x.cells.columns:
                warn(f'{x.cells.origin} has no column "{feature.name}", which is read as gaps.')
            if feature.kind != "category":
                feature_values(feature, x)  # refuses a cell that is no number or date
            inputs = replace(feature, possible=(), flags_rare=False, declared=False)  # which leaves what has no input
            if may_be_novel(inputs, x) and len(found := np.argwhere(novel_cells(inputs, x))):
                column, row = feature.column_in(x), int(x.rows[found[0, 0]])
                where = f'{x.cells.origin}, row {x.cells.row_numbers[row]}, column "{column.name}"'
                what = f"{column.cell(row)} is" if found[0, 1] else f"{where}: the cell is empty or marked as missing,"
                warn(f"{what} unlike any value of that column in training.")

    def store(self, x: Table) -> Tensor:
        """Return the inputs of the numbers and dates, followed by one value for each categorical column.

        That value is the category's index in the network's input, or -1 if it has none.
        """
        place = offset = sum(feature.width for feature in self._numeric)
        result, at = np.empty((place + len(self._categorical), len(x)), np.float32), 0
        for feature in self._numeric:
            for row, number in enumerate((feature, *feature.parts), at):
                values = (feature_values(number, x) - number.mean) / number.std
                absent = np.isnan(values)
                result[row] = np.where(absent, 0, values.clip(-FARTHEST, FARTHEST))
            result[row + 1 : at + feature.width] = absent
            at += feature.width
        for at, feature in enumerate(self._categorical, offset):
            rare = len(feature.categories) if feature.rare else -1
            slots = category_slots(feature, x, rare)
            result[at] = np.where(slots < 0, -1, place + slots)
            place += feature.width
        return torch.from_numpy(np.ascontiguousarray(result.T))

    def numbers(self, x: Table) -> Array:
        values = [feature_values(number, x) for number in self._numbers.values()]
        return np.reshape(values, (self.channels, len(x))).T

    def feed(self, stored: Tensor) -> Tensor:
        if not (count := len(self._categorical)):
            return stored
        numbers, places = stored[:, :-count], stored[:, -count:].long()
        result = F.pad(numbers, (0, self.shape[0] - numbers.shape[1]))
        return result.scatter_add_(1, places.clamp(min=0), (places >= 0).to(stored.dtype))

    def expand(self, x: Tensor) -> Tensor:
        return self._bins(x) if self.expands else x

    @property
    def look_up(self) -> Callable[[Tensor, Tensor, Tensor], Tensor] | None:
        return self._bins.looked_up if self.kind == "table" and self.expands and self._bins.has_many else None

    def winsorised(self, x: Tensor) -> Tensor:
        return self._bins.cut_off(x) if self.expands else x

    def novel(self, x: Table) -> Array:
        found = np.zeros((len(x), 3), bool)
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
            if len(values := values[~np.isnan(values)]) < 20:
                continue
            where = f'{x.cells.origin}: "{feature.name}"'
            if all(abs(middle(values) - feature.mean) > 2 * feature.std for middle in _MIDDLES):
                mean = shown(feature, feature.mean) if feature.clock else f"{feature.mean:.4g}"
                warn(f"{where} lies far from its mean in training, {mean}. Is it in another unit?")
            elif (share := np.mean(~is_among(values, feature.possible))) > _MANY_IMPOSSIBLE:
                warn(f"{where} lies outside what is possible in {share:.0%} of the rows. Is it coded otherwise?")

    @property
    def settings(self) -> dict[str, Any]:
        return {"numbers": "bins" if self.binned else "standard"}

    @property
    def table_features(self) -> tuple[Feature, ...]:
        return self.features

    @property
    def terms(self) -> list[Term]:
        return table_terms(self.features) if self.kind == "table" else []  # text and windows are more than columns

    def term_values(self, x: Table) -> Array:
        return table_values(self.features, x)

    @property
    def expands(self) -> bool:
        return self.binned

    @property
    def module_shape(self) -> tuple[int, ...]:
        return (self.shape[0] + sum(len(number.edges[1:]) for number in self._numbers.values()),)

    @property
    def channel_names(self) -> list[str]:
        return [own.title for own in self._numbers.values()]

    @property
    def channels(self) -> int:
        return len(self._numbers)

    @property
    def columns(self) -> list[str]:
        return [feature.name for feature in self.features]

    @property
    def distance_inputs(self) -> int:
        return self.shape[0]

    @property
    def input_scales(self) -> list[float]:
        return [self._numbers[at].std if at in self._numbers else 1.0 for at in range(self.distance_inputs)]

    def columns_at(self, inputs: Sequence[int]) -> list[str]:
        return [
            own.name for own, place in self.inputs_of.items() if any(place.start <= at < place.stop for at in inputs)
        ]

    @property
    def category_spans(self) -> list[tuple[int, int]]:
        return [(place.start, place.stop) for own, place in self.inputs_of.items() if own.kind == "category"]

    @cached_property
    def inputs_of(self) -> dict[Feature, slice]:
        ordered = self._numeric + self._categorical
        ends = np.cumsum([feature.width for feature in ordered]).tolist()
        return {feature: slice(end - feature.width, end) for feature, end in zip(ordered, ends, strict=True)}

    @cached_property
    def _numbers(self) -> dict[int, Feature]:
        """Each number, date and part of a date, by its index in the network's input."""
        starts = ((feature, self.inputs_of[feature].start) for feature in self._numeric)
        return {at: number for own, start in starts for at, number in enumerate((own, *own.parts), start)}

    @cached_property
    def _bins(self) -> PiecewiseLinear:
        numbers = self._numbers.items()
        bins = {at: ([(edge - own.mean) / own.std for edge in own.edges], own.height) for at, own in numbers}
        limits = [self._numbers[at].limit if at in self._numbers else 1.0 for at in range(self.shape[0])]
        return PiecewiseLinear(bins, limits)

    @cached_property
    def _numeric(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind != "category"]

    @cached_property
    def _categorical(self) -> list[Feature]:
        return [feature for feature in self.features if feature.kind == "category"]

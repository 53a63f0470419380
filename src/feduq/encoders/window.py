"""The encoder for a table in time order, of which each row stands for the window that it ends."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.data.tables.table import Table
from feduq.data.tables.windows import series_of, warn_of_disorder
from feduq.encoders.feature import may_be_novel, novel_cells
from feduq.encoders.table import TableEncoder


@dataclass(frozen=True)
class WindowEncoder(TableEncoder):
    """Gives a network N×C×T: each of a table's inputs as a channel, over the T rows of the window."""

    kind: Literal["window"]  # type: ignore[assignment]
    _: KW_ONLY
    series: tuple[str, ...]  # the columns at whose changes a window ends

    @classmethod
    def of(cls, x: Any) -> None:
        return None

    @classmethod
    def over(cls, table: TableEncoder, window: int, series: tuple[str, ...]) -> Self:
        """Return the encoder for windows of that many of the table's rows."""
        return cls("window", (table.shape[0], window), "float32", features=table.features, series=series)

    def without_bins(self) -> Self:
        return self

    def with_series(self, series: tuple[str, ...]) -> Self:
        return replace(self, series=series)

    def __str__(self) -> str:
        return f"windows of {self.shape[1]:,} rows of a table"

    def warn_of_shifts(self, x: Table) -> None:
        super().warn_of_shifts(x)
        warn_of_disorder(x.cells, series_of(x.cells, self.series))

    def store(self, x: Table) -> Tensor:
        windows = series_of(x.cells, self.series).windows(x.rows, self.shape[1])
        rows, places = np.unique(windows, return_inverse=True)
        return super().store(replace(x, rows=rows))[torch.from_numpy(places.reshape(windows.shape))]

    def feed(self, stored: Tensor) -> Tensor:
        return super().feed(stored.flatten(0, 1)).unflatten(0, stored.shape[:2]).mT.contiguous()

    def example_columns(self, rows: int, rng: np.random.Generator) -> dict[str, Sequence[Any]]:
        return {name: [1.0] * rows for name in self.series}

    def novel(self, x: Table) -> Array:
        """A window that lacks rows has a gap that training never saw. A missing cell is taken as its column's mean."""
        found = np.zeros((len(x), 3), bool)
        found[:, 0] = ~self.complete(x)
        for feature in self.features:
            found[:, 1:] |= may_be_novel(feature, x) and novel_cells(feature, x)[:, 1:]
        return found

    def complete(self, x: Table) -> Array:
        return self.rows_so_far(x) >= self.shape[1]

    def rows_so_far(self, x: Table) -> Array:
        """Return the length of each row's series up to that row."""
        return series_of(x.cells, self.series).rank[x.rows] + 1

    def attack_step(self) -> Tensor:
        return super().attack_step()[:, None]

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"window": self.shape[1]}

    @property
    def suited_model(self) -> str:
        return "cnn1d"

    @property
    def module_shape(self) -> tuple[int, ...]:
        return self.shape

    @property
    def distance_inputs(self) -> int:
        return 0

"""What all workers agree on about their rows, and how rows become a network's input."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feduq.data.image_files import ImageFiles
from feduq.data.labels import Label, positions
from feduq.data.rows import Array, Chain, Rows
from feduq.data.tables.table import Table
from feduq.data.torch_datasets import DatasetRows
from feduq.encoders.table import Feature, check_columns, novel_rows, spread_out, stored
from feduq.errors import Refusal

Kind = Literal["image", "float", "integer", "table"]


def form(x: Any) -> tuple[Kind, tuple[int, ...], str]:
    """The kind of input, the shape of one row as a network gets it, and the type of its values."""
    if isinstance(x, Table):
        return "table", (), "float32"
    if isinstance(x, ImageFiles):
        return "image", x.shape, "uint8"
    x = x.example if isinstance(x, DatasetRows) else x
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        return "image", (x.shape[3] if x.ndim == 4 else 1, *x.shape[1:3]), "uint8"
    return ("float" if x.dtype.kind == "f" else "integer"), x.shape[1:], x.dtype.name


def describe(kind: str, shape: tuple[int, ...]) -> str:
    if kind == "image":
        return f"uint8 images of {shape[1]}×{shape[2]}×{shape[0]}"
    return "rows of a table" if kind == "table" else f"{kind} rows of shape {'×'.join(map(str, shape))}"


def as_given(x: Any) -> Any:
    """An array or a DataFrame of the rows, for the user's own functions."""
    if isinstance(x, Chain):
        parts = [as_given(part) for part in x.parts()]
        return pd.concat(parts) if isinstance(parts[0], pd.DataFrame) else np.concatenate(parts)
    return np.array(x) if isinstance(x, np.ndarray) else x.as_given()


@dataclass(frozen=True)
class Schema:
    kind: Kind
    shape: tuple[int, ...]
    dtype: str  # of what is stored
    classes: tuple[Label, ...] = ()  # none in regression
    mean: tuple[float, ...] = ()  # empty where an array is not standardised
    std: tuple[float, ...] = ()
    features: tuple[Feature, ...] = ()  # of a table
    target_mean: float = 0.0
    target_std: float = 1.0

    @property
    def regression(self) -> bool:
        return not self.classes

    @property
    def outputs(self) -> int:
        """One logit for each class, or a mean and a log-variance."""
        return len(self.classes) or 2

    def check(self, rows: Rows) -> None:
        for x in rows.x.sets if isinstance(rows.x, Chain) else [rows.x]:
            kind, shape, _ = form(x)
            flexible = isinstance(x, Table) or (isinstance(x, ImageFiles) and self.shape[0] <= 4)
            if (kind != self.kind and (kind, self.kind) != ("integer", "float")) or not (
                flexible or shape == self.shape
            ):
                problem = f"holds {describe(kind, shape)}, but the model is for {describe(self.kind, self.shape)}."
                advice = " Images are uint8, and a single one needs x[None]." if self.kind == "image" != kind else ""
                raise Refusal(f"{rows.origin} {problem}{advice}", f"It {problem}")
            if isinstance(x, Table):
                check_columns(self.features, x)

    def novel(self, x: Any) -> Array:
        """The rows that hold something of which training saw nothing."""
        if isinstance(x, Chain):
            return np.concatenate([self.novel(part) for part in x.parts()])
        return novel_rows(self.features, x) if isinstance(x, Table) else np.zeros(len(x), bool)

    def store(self, x: Any) -> Tensor:
        """Rows in the form that training keeps in memory. Images stay bytes, N×H×W×C."""
        if isinstance(x, Chain):
            return torch.cat([self.store(part) for part in x.parts()])
        if isinstance(x, Table):
            return torch.from_numpy(np.ascontiguousarray(stored(self.features, x)))
        x = x.load(self.shape) if isinstance(x, ImageFiles) else x.as_given() if isinstance(x, DatasetRows) else x
        if self.kind == "image":
            return torch.from_numpy(np.array(x, order="C")).view(len(x), *self.shape[1:], self.shape[0])
        if self.mean:
            # Wide values are centred before they are rounded to float32.
            mean, std = self._scale if x.dtype.itemsize > 4 else (part.astype("f") for part in self._scale)
            x = (x - mean) / std
        return torch.from_numpy(np.array(x, self.dtype, order="C"))

    def feed(self, values: Tensor) -> Tensor:
        """Stored rows as the network's input."""
        if self.kind == "table":
            return spread_out(values, self._categorical, self.shape[0])
        if self.kind != "image":
            return values
        x = values.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if not self.mean:
            return x.div_(255)
        mean, std = (x.new_tensor(part) for part in self._scale)
        return x.sub_(mean).div_(std)

    def targets(self, y: Array) -> Tensor:
        """Places among the classes, or standardised values."""
        if self.regression:
            return torch.from_numpy((y.astype(float) - self.target_mean) / self.target_std).float()
        return torch.from_numpy(positions(y, self.classes))

    def example(self, rows: int) -> Tensor:
        """Made-up input with which to try a network out. Integers are 0 or 1, which any embedding has."""
        x = np.random.default_rng(0).random((rows, *self.shape), np.float32)
        if self.kind == "integer":
            x.reshape(rows, -1)[:, 0] = 1  # a sequence of nothing but padding may be refused
            return torch.from_numpy(x.round().astype(self.dtype))
        return torch.from_numpy(x)

    @cached_property
    def _scale(self) -> tuple[Array, Array]:
        shape = (-1,) + (1,) * (len(self.shape) - 1)
        return np.reshape(self.mean, shape), np.reshape(self.std, shape)

    @cached_property
    def _categorical(self) -> int:
        return sum(feature.kind == "category" for feature in self.features)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema":
        features = [Feature(**_with_tuples(feature)) for feature in values["features"]]
        return cls(**_with_tuples(values | {"features": features}))


def _with_tuples(values: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

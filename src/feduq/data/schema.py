"""What all workers agree on about their rows, and how rows become a network's input."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from feduq.data.labels import Label, positions
from feduq.data.rows import Array, Rows
from feduq.errors import FeduqError

Kind = Literal["image", "float", "integer"]


def form(x: Array) -> tuple[Kind, tuple[int, ...]]:
    """The kind of input, and the shape of one row as a network gets it."""
    if x.dtype == np.uint8 and x.ndim in (3, 4):
        return "image", (x.shape[3] if x.ndim == 4 else 1, *x.shape[1:3])
    return ("float" if x.dtype.kind == "f" else "integer"), x.shape[1:]


def describe(kind: str, shape: tuple[int, ...]) -> str:
    if kind == "image":
        return f"uint8 images of {shape[1]}×{shape[2]}×{shape[0]}"
    return f"{kind} rows of shape {'×'.join(map(str, shape))}"


def scaled_together(x: Array) -> Array:
    """[values, scales]: a column of features has its own scale, and so has a channel of an image."""
    kind, shape = form(x)
    if kind == "image" or len(shape) == 1:
        return x.reshape(-1, shape[0])
    return np.moveaxis(x, 1, -1).reshape(-1, shape[0]) if len(shape) == 3 else x.reshape(-1, 1)


@dataclass(frozen=True)
class Schema:
    kind: Kind
    shape: tuple[int, ...]
    dtype: str  # of what is stored
    classes: tuple[Label, ...]
    mean: tuple[float, ...] = ()  # empty where the input is not standardised
    std: tuple[float, ...] = ()

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def check(self, rows: Rows) -> None:
        kind, shape = form(rows.x)
        widens = kind == "integer" and self.kind == "float"
        if shape != self.shape or (kind != self.kind and not widens):
            raise FeduqError(
                f"{rows.origin} holds {describe(kind, shape)}, but the model is for {describe(self.kind, self.shape)}."
            )

    def store(self, x: Array) -> Tensor:
        """Rows in the form that training keeps in memory. Images stay bytes, N×H×W×C."""
        if self.kind == "image":
            return torch.from_numpy(np.array(x, order="C")).view(len(x), *self.shape[1:], self.shape[0])
        if self.mean:
            # Wide values are centred before they are rounded to float32.
            mean, std = self._scale if x.dtype.itemsize > 4 else (part.astype("f") for part in self._scale)
            x = (x - mean) / std
        return torch.from_numpy(np.array(x, self.dtype, order="C"))

    def feed(self, stored: Tensor) -> Tensor:
        """Stored rows as the network's input."""
        if self.kind != "image":
            return stored
        x = stored.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
        if not self.mean:
            return x.div_(255)
        mean, std = (x.new_tensor(part) for part in self._scale)
        return x.sub_(mean).div_(std)

    def targets(self, y: Array) -> Tensor:
        return torch.from_numpy(positions(y, self.classes))

    def example(self, rows: int) -> Tensor:
        """Made-up input with which to try a network out. Integers are 0, which any embedding has."""
        if self.kind == "integer":
            return torch.from_numpy(np.zeros((rows, *self.shape), self.dtype))
        return torch.rand(rows, *self.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)

    @cached_property
    def _scale(self) -> tuple[Array, Array]:
        shape = (-1,) + (1,) * (len(self.shape) - 1)
        return np.reshape(self.mean, shape), np.reshape(self.std, shape)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Schema":
        fields: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        return cls(**fields)

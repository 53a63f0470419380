"""The encoder for arrays of floats or integers, of any shape."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array, as_given
from feduq.data.torch_datasets import example_array
from feduq.encoders.encoder import Encoder
from feduq.encoders.image import ImageEncoder
from feduq.encoders.terms import Term


@dataclass(frozen=True)
class ArrayEncoder(Encoder):
    """Encodes arrays. Floats become float32. Integers stay as they are, as token ids must, unless standardised."""

    kind: Literal["float", "integer"]
    by_channel: bool = False  # rows of the shape C×T are signals, whose channels are scaled each by itself

    @classmethod
    def of(cls, x: Any) -> Self | None:
        if (first := example_array(x)) is None or first.dtype.names or ImageEncoder.of(x):
            return None
        return cls("float" if first.dtype.kind == "f" else "integer", first.shape[1:], first.dtype.name)

    def __str__(self) -> str:
        return f"{self.kind} rows of shape {'×'.join(map(str, self.shape))}"

    def accepts(self, x: Any) -> bool:
        found = self.of(x)
        return found is not None and found.shape == self.shape and found.kind in (self.kind, "integer")

    def store(self, x: Any) -> Tensor:
        x = x if isinstance(x, np.ndarray) else x.as_given()
        if self.mean:
            # Wide values are centred before they are rounded to float32.
            mean, std = self._scale if x.dtype.itemsize > 4 else (part.astype("f") for part in self._scale)
            x = (x - mean) / std
        return torch.from_numpy(np.array(x, self.dtype, order="C"))

    def numbers(self, x: Any) -> Array:
        return np.moveaxis(as_given(x), 1, -1).reshape(-1, self.channels)

    def example(self, rows: int) -> Tensor:
        """Return made-up input, [rows, *shape]. Integers are 0 or 1, which any embedding has."""
        x = super().example(rows)
        if self.kind == "float":
            return x
        x.view(rows, -1)[:, 0] = 1  # a sequence of nothing but padding may be refused
        return torch.from_numpy(x.round().numpy().astype(self.dtype))

    def standardised(self, mean: Sequence[float], std: Sequence[float]) -> Self:
        return replace(super().standardised(mean, std), kind="float", dtype="float32")

    def attack_step(self) -> Tensor:
        return super().attack_step() * (self.kind == "float")

    @property
    def channels(self) -> int:
        return self.shape[0] if self.by_channel else super().channels

    @property
    def terms(self) -> list[Term]:
        if len(self.shape) != 1:
            return []
        means, stds = (np.resize(own, self.shape).tolist() for own in (self.mean or 0.0, self.std or 1.0))
        names = self.columns_at(range(self.shape[0]))
        return [Term(name, name, "number", mean, std) for name, mean, std in zip(names, means, stds, strict=True)]

    @property
    def suited_model(self) -> str | None:
        return "cnn1d" if holds_signals(self) else None


def holds_signals(encoder: Encoder) -> bool:
    """Whether the rows look like signals: floats of the shape C×T, over at least 16 points in time."""
    return encoder.kind == "float" and len(encoder.shape) == 2 and encoder.shape[1] >= 16

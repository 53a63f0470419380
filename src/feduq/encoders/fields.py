"""The encoder for inputs that are a dict or a tuple of tensors. Only a user's own module takes them."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array, as_given
from feduq.data.torch_datasets import example_array
from feduq.encoders.encoder import Encoder


@dataclass(frozen=True)
class Field:
    """One tensor of the input: its key, or its place in a tuple, and the shape and the type of one row of it."""

    name: str
    shape: tuple[int, ...]
    dtype: Literal["int64", "float32", "bool"]


@dataclass(frozen=True)
class FieldsEncoder(Encoder):
    """Lays a row's tensors end to end, in a type that holds them all exactly. `unpack` parts them again."""

    kind: Literal["fields"]
    _: KW_ONLY
    fields: tuple[Field, ...]

    @classmethod
    def of(cls, x: Any) -> Self | None:
        if (first := example_array(x)) is None or not first.dtype.names:
            return None
        parts: dict[str, Any] = {name: first[name] for name in first.dtype.names}
        return cls.with_fields(tuple(Field(name, own.shape[1:], own.dtype.name) for name, own in parts.items()))

    @classmethod
    def with_fields(cls, fields: tuple[Field, ...]) -> Self:
        """Return the encoder for those tensors."""
        dtype = np.result_type(*(own.dtype for own in fields)).name
        return cls("fields", (sum(math.prod(own.shape) for own in fields),), dtype, fields=fields)

    def __str__(self) -> str:
        return "the tensors " + ", ".join(f"{own.name} ({own.dtype} {list(own.shape)})" for own in self.fields)

    def accepts(self, x: Any) -> bool:
        return self.of(x) == self

    def store(self, x: Any) -> Tensor:
        x = x if isinstance(x, np.ndarray) else as_given(x)
        parts = [x[own.name].reshape(len(x), math.prod(own.shape)) for own in self.fields]
        return torch.from_numpy(np.concatenate(parts, 1, dtype=self.dtype))

    def numbers(self, x: Any) -> Array:
        raise NotImplementedError("a user's own module gets its input unscaled")

    def example(self, rows: int) -> Tensor:
        """Return made-up input. Integers and booleans are 1, which any embedding has and which masks nothing out."""
        return super().example(rows).where(self._of_floats, 1).to(getattr(torch, self.dtype))

    def example_rows(self, rows: int, rng: np.random.Generator) -> Array:
        result = np.empty(rows, [(own.name, own.dtype, own.shape) for own in self.fields])
        parts = self.unpack(self.example(rows))
        for name, values in zip(self.field_names, parts.values() if isinstance(parts, dict) else parts, strict=True):
            result[name] = values.numpy()
        return result

    def attack_step(self) -> Tensor:
        return self._of_floats.float()

    def unpack(self, x: Tensor) -> dict[str, Tensor] | tuple[Tensor, ...]:
        pieces = x.split([math.prod(own.shape) for own in self.fields], 1)
        parts = {
            own.name: piece.reshape(x.shape[0], *own.shape).to(getattr(torch, own.dtype))
            for own, piece in zip(self.fields, pieces, strict=True)
        }
        return tuple(parts.values()) if self.fields[0].name.isdecimal() else parts

    @property
    def field_names(self) -> list[str]:
        return [own.name for own in self.fields]

    @property
    def _of_floats(self) -> Tensor:
        return torch.cat([torch.full([math.prod(own.shape)], own.dtype == "float32") for own in self.fields])

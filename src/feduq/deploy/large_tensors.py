"""Sending a query's large tensors in parts, such as the draws of a large model.

The query names each by its checksum. A site says which part it lacks, and gets the query again with that part enclosed.
It keeps the tensors for the queries that follow, so those of one posterior travel once.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from math import prod
from typing import Any, Literal

import torch
from torch import Tensor

from feduq.deploy import wire
from feduq.deploy.wire import PartName, QueryRequest, TensorPart
from feduq.errors import FeduqError, Refusal
from feduq.federation.protocol import LARGEST_POSTERIOR
from feduq.tensor_stream import bytes_of

PART = 2**25  # bytes; a tensor that has more travels in parts
_MARK = "\0parts"  # no column has this name
_TYPES = {torch.float32: "float32", torch.float64: "float64"}


class PartMissing(Exception):
    """Raised when a site lacks a part of a tensor that a query names."""

    def __init__(self, name: PartName) -> None:
        self.name = name


@dataclass(frozen=True)
class _Named:
    """What stands in a query in place of a large tensor."""

    checksum: str
    dtype: Literal["float32", "float64"]
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        if min(self.shape, default=0) < 1 or len(self.shape) > 8:
            raise ValueError("the shape is out of range")

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * (4 if self.dtype == "float32" else 8)


def by_parts(request: QueryRequest) -> tuple[QueryRequest, dict[str, Tensor]]:
    """Return the query with names in place of its large tensors, and those tensors by their checksums."""
    large: dict[str, Tensor] = {}

    def name(tensor: Tensor) -> Any:
        if tensor.nbytes <= PART or tensor.dtype not in _TYPES:
            return tensor
        own = tensor.detach().cpu().contiguous()
        large[checksum := sha256(bytes_of(own)).hexdigest()] = own
        return {_MARK: {"checksum": checksum, "dtype": _TYPES[own.dtype], "shape": list(own.shape)}}

    arguments = wire.as_json(request.arguments, name)
    if sum(tensor.nbytes for tensor in large.values()) > LARGEST_POSTERIOR:
        raise FeduqError(f"A site takes {LARGEST_POSTERIOR:,} bytes of weights. Use fewer members or samples.")
    return (replace(request, arguments=arguments) if large else request), large


def part_of(large: Mapping[str, Tensor], name: PartName) -> TensorPart:
    """Return the part that a site asks for, or refuse a name that is none of these tensors' parts."""
    if name.checksum not in large or name.offset not in range(0, large[name.checksum].nbytes, PART):
        raise Refusal("It asks for weights that the request does not name.")
    return TensorPart(name, large[name.checksum].view(-1).view(torch.uint8)[name.offset : name.offset + PART])


class HeldTensors:
    """The large tensors that a site holds in memory: those of the last query that named any."""

    def __init__(self) -> None:
        self._contents: dict[str, Tensor] = {}  # bytes, by checksum
        self._filled: dict[str, int] = {}

    def completed(self, request: QueryRequest, enclosed: TensorPart | None) -> QueryRequest:
        """Take the enclosed part, and return the query with its large tensors, or raise `PartMissing`."""
        named: list[_Named] = []
        _map_names(request.arguments, named.append)
        if not named:
            return request
        sizes = {own.checksum: own.nbytes for own in named}
        if sum(sizes.values()) > LARGEST_POSTERIOR or any(own.nbytes != sizes[own.checksum] for own in named):
            raise Refusal(f"The query's tensors are malformed, or have more than {LARGEST_POSTERIOR:,} bytes.")
        self._contents = {name: own for name, own in self._contents.items() if len(own) == sizes.get(name)}
        self._filled = {name: self._filled[name] for name in self._contents}
        if enclosed and enclosed.name.checksum in sizes:
            self._add(enclosed, sizes[enclosed.name.checksum])
        for checksum, size in sizes.items():
            if (filled := self._filled.get(checksum, 0)) < size:
                raise PartMissing(PartName(checksum, filled))
        return replace(request, arguments=_map_names(request.arguments, self._tensor))

    def clear(self) -> None:
        self._contents, self._filled = {}, {}

    def _add(self, part: TensorPart, size: int) -> None:
        """Append the part to its tensor if it is the next one, and check a tensor that is then whole."""
        checksum, offset, content = part.name.checksum, part.name.offset, part.content
        if content.dtype != torch.uint8 or content.shape != (min(PART, size - offset),):
            raise Refusal("A part of a tensor is malformed.")
        if offset != self._filled.get(checksum, 0):
            return
        if offset == 0:
            self._contents[checksum] = torch.empty(size, dtype=torch.uint8)
        self._contents[checksum][offset : offset + len(content)] = content
        self._filled[checksum] = offset + len(content)
        if self._filled[checksum] == size and sha256(bytes_of(self._contents[checksum])).hexdigest() != checksum:
            self.clear()
            raise Refusal("A tensor that came in parts does not have its checksum.")

    def _tensor(self, named: _Named) -> Tensor:
        return self._contents[named.checksum].view(getattr(torch, named.dtype)).view(named.shape)


def _map_names(value: Any, change: Any) -> Any:
    """Copy a query's arguments as they have travelled, with `change` applied to each name of a large tensor."""
    if isinstance(value, dict):
        if _MARK in value:
            return change(wire.checked(value[_MARK], _Named))
        return {name: _map_names(part, change) for name, part in value.items()}
    return [_map_names(part, change) for part in value] if isinstance(value, list) else value

"""A network's state as a row of numbers, so that many networks are a matrix."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class State:
    """One network, or with a leading dimension several."""

    floats: Tensor  # [..., P] float32: trainable weights, then buffers, then what never changes
    integers: Tensor  # [..., Q] int64: integer and boolean buffers

    def __len__(self) -> int:
        return len(self.floats)

    def __getitem__(self, index: Any) -> "State":
        return State(self.floats[index], self.integers[index])

    def to(self, device: torch.device | str) -> "State":
        return State(self.floats.to(device), self.integers.to(device))

    @property
    def nbytes(self) -> int:
        return self.floats.nbytes + self.integers.nbytes

    @staticmethod
    def stack(states: Sequence["State"]) -> "State":
        return State(torch.stack([s.floats for s in states]), torch.stack([s.integers for s in states]))


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    span: slice  # in the floats or the integers, by its dtype

    def view(self, state: State) -> Tensor:
        row = state.floats if self.dtype.is_floating_point else state.integers
        return row[..., self.span].view((*row.shape[:-1], *self.shape)).to(self.dtype)


class Layout:
    """Where each tensor lies in a row. A tied tensor lies there once, under its first name."""

    def __init__(self, module: nn.Module) -> None:
        tensors = _tensors(module)
        learnt = [name for name, weight in module.named_parameters() if weight.requires_grad]
        # A buffer with infinities is a mask, and arithmetic on it would give NaN.
        running = [n for n, b in module.named_buffers() if b.is_floating_point() and b.isfinite().all()]
        moving = {*learnt, *running}
        fixed = [n for n, tensor in tensors.items() if tensor.is_floating_point() and n not in moving]
        self.floats = _place([*learnt, *running, *fixed], tensors)
        self.integers = _place([n for n, t in tensors.items() if not t.is_floating_point()], tensors)
        self.entries = {entry.name: entry for entry in self.floats + self.integers}
        self.learnt = self.floats[: len(learnt)]
        self.running = self.floats[len(learnt) : len(moving)]
        self.fixed = self.floats[len(moving) :]
        self.trainable = sum(tensors[name].numel() for name in learnt)
        self.moving = sum(tensors[name].numel() for name in moving)  # what a worker uploads

    def views(self, state: State) -> dict[str, Tensor]:
        return {name: entry.view(state) for name, entry in self.entries.items()}

    def pack(self, tensors: Mapping[str, Tensor], leading: tuple[int, ...] = ()) -> State:
        """The inverse of `views`."""
        device = tensors[self.floats[0].name].device

        def row(entries: list[Entry], dtype: torch.dtype) -> Tensor:
            result = torch.empty(*leading, entries[-1].span.stop if entries else 0, dtype=dtype, device=device)
            for entry in entries:
                result[..., entry.span].view((*leading, *entry.shape)).copy_(tensors[entry.name].detach())
            return result

        return State(row(self.floats, torch.float32), row(self.integers, torch.int64))

    def read(self, module: nn.Module) -> State:
        return self.pack(_tensors(module))

    @torch.no_grad()
    def write(self, module: nn.Module, state: State) -> None:
        for name, tensor in _tensors(module).items():
            tensor.copy_(self.entries[name].view(state))


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def _place(names: Iterable[str], tensors: Mapping[str, Tensor]) -> list[Entry]:
    entries, start = [], 0
    for name in names:
        tensor = tensors[name]
        entries.append(Entry(name, tuple(tensor.shape), tensor.dtype, slice(start, start + tensor.numel())))
        start += tensor.numel()
    return entries

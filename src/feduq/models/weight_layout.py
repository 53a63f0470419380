"""A network's state as a row of numbers, so that many networks are a matrix."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor, nn

_NOTHING = torch.zeros(0)


@dataclass(frozen=True)
class State:
    """The tensors of one network or, with a leading dimension, of several."""

    floats: Tensor  # [..., P] float32: the trainable weights, then the float buffers
    integers: Tensor  # [..., Q] int64: integer and boolean buffers
    # What training never changes. States share one tensor [F] of it, unless they differ in it: then it is [..., F].
    frozen: Tensor = _NOTHING

    def __len__(self) -> int:
        return len(self.floats)

    def __getitem__(self, index: Any) -> "State":
        return State(
            self.floats[index], self.integers[index], self.frozen[index] if self.frozen.ndim > 1 else self.frozen
        )

    def to(self, device: torch.device | str) -> "State":
        return State(*(part.to(device) for part in vars(self).values()))

    @property
    def nbytes(self) -> int:
        """The number of bytes that travel with each download or upload. The frozen weights are not among them."""
        return self.floats.nbytes + self.integers.nbytes

    @staticmethod
    def stack(states: Sequence["State"]) -> "State":
        """Join states along a new leading dimension. Frozen weights that are equal in all stay one shared tensor."""
        frozen = states[0].frozen
        if not all(state.frozen is frozen or state.frozen.equal(frozen) for state in states):
            frozen = torch.stack([state.frozen for state in states])
        return State(torch.stack([s.floats for s in states]), torch.stack([s.integers for s in states]), frozen)


@dataclass(frozen=True)
class Entry:
    """The place of one of the module's tensors in a state."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    part: str  # the field of the state
    span: slice

    def view(self, state: State) -> Tensor:
        """Return this tensor out of a state, in its own shape and type, after the state's leading dimensions."""
        row = getattr(state, self.part)
        own = row[..., self.span].view((*row.shape[:-1], *self.shape)).to(self.dtype)
        return own.expand((*state.floats.shape[:-1], *self.shape)) if self.part == "frozen" else own


class Layout:
    """The places of all of a module's tensors in a state. A tied tensor lies there once, under its first name.

    `floats`, `frozen` and `integers` list the entries of each part of the state. `floats` is made of `learnt`, the
    trainable weights, and `running`, the buffers that training moves. `trainable` counts the values in `learnt`.
    """

    def __init__(self, module: nn.Module, frozen_buffers: Collection[str] = ()) -> None:
        tensors = _tensors(module)
        learnt = [name for name, weight in module.named_parameters() if weight.requires_grad]
        # A buffer with infinities is a mask, and arithmetic on it would give NaN.
        running = [n for n, b in module.named_buffers() if b.is_floating_point() and b.isfinite().all()]
        moving = dict.fromkeys(learnt + [name for name in running if name not in frozen_buffers])
        self.floats = _place(moving, tensors, "floats")
        self.frozen = _place(
            [n for n, t in tensors.items() if t.is_floating_point() and n not in moving], tensors, "frozen"
        )
        self.integers = _place([n for n, t in tensors.items() if not t.is_floating_point()], tensors, "integers")
        self.entries = {entry.name: entry for entry in self.floats + self.frozen + self.integers}
        self.learnt, self.running = self.floats[: len(learnt)], self.floats[len(learnt) :]
        self.trainable = sum(tensors[name].numel() for name in learnt)

    def views(self, state: State) -> dict[str, Tensor]:
        """Return each tensor of the state, by its name in the module."""
        return {name: entry.view(state) for name, entry in self.entries.items()}

    def learnt_weights(self, module: nn.Module) -> list[nn.Parameter]:
        """Return the module's trainable parameters, in the order in which a state holds them."""
        weights = dict(module.named_parameters())
        return [weights[entry.name] for entry in self.learnt]

    def pack(self, tensors: Mapping[str, Tensor], leading: tuple[int, ...] = (), frozen: bool = False) -> State:
        """Copy tensors by name, each [*leading, ...], into a new state. It is the inverse of `views`.

        The frozen weights are copied only with `frozen`.
        """
        device = tensors[self.floats[0].name].device

        def row(entries: list[Entry], dtype: torch.dtype = torch.float32) -> Tensor:
            result = torch.empty(*leading, entries[-1].span.stop if entries else 0, dtype=dtype, device=device)
            for entry in entries:
                result[..., entry.span].view((*leading, *entry.shape)).copy_(tensors[entry.name].detach())
            return result

        return State(row(self.floats), row(self.integers, torch.int64), row(self.frozen) if frozen else _NOTHING)

    def read(self, module: nn.Module, frozen: bool = False) -> State:
        """Copy the module's tensors into a new state. The frozen weights are copied only with `frozen`."""
        return self.pack(_tensors(module), (), frozen)

    @torch.no_grad()
    def write(self, module: nn.Module, state: State) -> None:
        """Copy a state into the module's tensors."""
        for name, tensor in _tensors(module).items():
            tensor.copy_(self.entries[name].view(state))

    def completed(self, stored: State, start: State) -> State:
        """Return a stored state with the frozen weights of the state that it started from.

        In checkpoints of format 1 the floats end in a copy of those, which is cut off.
        """
        return State(stored.floats[: self.floats[-1].span.stop], stored.integers, start.frozen)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _place(names: Iterable[str], tensors: Mapping[str, Tensor], part: str) -> list[Entry]:
    entries, start = [], 0
    for name in names:
        tensor = tensors[name]
        entries.append(Entry(name, tuple(tensor.shape), tensor.dtype, part, slice(start, start + tensor.numel())))
        start += tensor.numel()
    return entries


def checksum(weights: Tensor) -> bytes:
    """Return the SHA-256 of frozen weights, by which a site or a checkpoint knows them without a copy."""
    return sha256(weights.cpu().contiguous().numpy().data).digest()

"""Dropout whose masks follow from a seed, in training and in prediction."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feduq.models.network import Network
from feduq.seeds import derive, seeded, stream


class DropoutStreams:
    """Draws each network's masks from its own seed, so that they do not depend on its neighbours.

    Sixteen bits an element are also several times faster than torch's Bernoulli draws.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._seeds = seeds

    def __call__(self, networks: int, count: int, p: float) -> Tensor:
        """Return the next masks of the first `networks`, as uint8 [networks, count]. A share `p` of them is 0."""
        words = -(-count // 4)
        bits = np.empty((networks, words), np.uint64)
        for row, source in zip(bits, self._sources, strict=False):
            row[:] = source.random_raw(words)
            source.advance(2**40 - words)  # the next mask starts at a place that padding cannot move
        return torch.from_numpy((bits.view(np.uint16)[:, :count] >= int(p * 2**16)).view(np.uint8))

    @cached_property
    def _sources(self) -> list[np.random.PCG64]:
        return [np.random.PCG64(seed) for seed in self._seeds]


_CHANNELWISE = (F.dropout1d, F.dropout2d, F.dropout3d)
_ALPHA = (F.alpha_dropout, F.feature_alpha_dropout)
_CLOSED = (nn.RNNBase, nn.MultiheadAttention)  # they draw their masks where these cannot be fixed


class FixedDropout:
    """Runs a network with its dropout on, under masks that depend only on a seed and the sample's number.

    The module stays in evaluation mode, so that nothing else of training comes along with the dropout. `exists` says
    whether it has any dropout, and `has_masks` whether the masks can be fixed. If its only dropout is inside recurrent
    or attention layers, they cannot, and those layers are put in training mode instead.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        # The rows need not be the first dimension. They are the one that changes with the batch.
        two, three = ([shape for *_, shape in self._calls(rows)] for rows in (2, 3))
        self._masks = [
            tuple(a if a == b else 1 for a, b in zip(*pair, strict=False)) for pair in zip(two, three, strict=False)
        ]
        closed = [layer for layer in network.module.modules() if isinstance(layer, _CLOSED) and layer.dropout > 0]
        self._woken = [] if self._masks else [layer for layer in closed if getattr(layer, "num_layers", 2) > 1]
        self.has_masks, self.exists = bool(self._masks), bool(self._masks or self._woken)

    @torch.no_grad()
    def forward(self, run: Callable[[Tensor], Tensor], x: Tensor, seed: int, sample: int) -> Tensor:
        """Return the output for x under one sample's masks. `run` calls the module, which is in evaluation mode."""
        calls = 0

        def drop(function: Callable[..., Tensor], values: Tensor, p: float) -> Tensor:
            nonlocal calls
            known = self._masks[calls] if calls < len(self._masks) else None
            calls += 1
            return _dropped(function, values, p, known or (1, *values.shape[1:]), (seed, sample, calls))

        for layer in self._woken:
            layer.train()
        try:
            with Intercept(drop, always=True):
                return run(x)
        finally:
            for layer in self._woken:
                layer.eval()

    def affine_masks(self, seed: int, sample: int) -> list[tuple[Tensor, Tensor]]:
        """Return each dropout call's scale and shift under one sample's masks. It gives values × scale + shift."""
        masks = []
        for call, ((function, p, _), shape) in enumerate(zip(self._calls(2), self._masks, strict=False), 1):
            zero, one = (_dropped(function, torch.full(shape, at), p, shape, (seed, sample, call)) for at in (0.0, 1.0))
            masks.append((one - zero, zero if function in _ALPHA else torch.zeros(())))
        return masks

    def _calls(self, rows: int) -> list[tuple[Callable[..., Tensor], float, tuple[int, ...]]]:
        """Return the function, the rate and the input's shape of each dropout call, in a pass on that many rows."""
        calls = []

        def note(function: Callable[..., Tensor], values: Tensor, p: float) -> Tensor:
            calls.append((function, p, tuple(values.shape)))
            return values

        with torch.no_grad(), seeded(0, device=self._network.device), Intercept(note, always=True):
            self._network.module.eval()(self._network.example(rows))
        return calls


def _dropped(
    function: Callable[..., Tensor], values: Tensor, p: float, shape: tuple[int, ...], key: tuple[int, int, int]
) -> Tensor:
    """Apply dropout under a mask of that shape. `key` holds the seed, the sample's number and the call's."""
    if function in _ALPHA:
        return _alpha(function, values, p, shape, derive(*key))
    if function in _CHANNELWISE:
        shape = (*shape[:2], *[1] * (len(shape) - 2))
    keep = stream(key[0], "dropout", *key[1:]).random(shape) >= p
    return values * torch.from_numpy(keep / (1 - p) if p < 1 else keep).to(values.device, values.dtype)


def _alpha(function: Callable[..., Tensor], values: Tensor, p: float, shape: tuple[int, ...], seed: int) -> Tensor:
    """Apply alpha dropout under a fixed mask. It is affine for a given mask, so its values at 0 and 1 define it."""
    ends = []
    for value in (0.0, 1.0):
        with seeded(seed):
            ends.append(function(torch.full(shape, value), p, True).to(values))
    return ends[0] + values * (ends[1] - ends[0])


class Intercept(TorchFunctionMode):
    """A context in which `drop(function, values, p)` replaces each active dropout call, or with `always` each one."""

    def __init__(self, drop: Callable[..., Tensor], always: bool) -> None:
        super().__init__()
        self._drop, self._always = drop, always

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.nn.functional passes all but the tensors by name.
        if func in (F.dropout, *_CHANNELWISE, *_ALPHA) and (self._always or kwargs["training"]) and kwargs["p"] > 0:
            dropped = self._drop(func, args[0], kwargs["p"])
            return args[0].copy_(dropped) if kwargs["inplace"] else dropped
        return func(*args, **(kwargs or {}))


def without_dropout() -> Intercept:
    """Return a context in which dropout passes its input on unchanged."""
    return Intercept(lambda function, values, p: values, always=False)

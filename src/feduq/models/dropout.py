"""Dropout at prediction time, with one mask for each sample that all rows share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feduq.models.network import Network
from feduq.seeds import derive, seeded, stream

_CHANNELWISE = (F.dropout1d, F.dropout2d, F.dropout3d)
_ALPHA = (F.alpha_dropout, F.feature_alpha_dropout)
_NORMS = (nn.modules.batchnorm._NormBase,)
_CLOSED = (nn.RNNBase, nn.MultiheadAttention)  # they draw their masks where these cannot be fixed


class FixedDropout:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._asleep: tuple[type, ...] = _NORMS + _CLOSED
        # The rows need not be the first dimension. They are the one that changes with the batch.
        two, three = (self._shapes(rows) for rows in (2, 3))
        self._masks = [
            tuple(a if a == b else 1 for a, b in zip(*pair, strict=False)) for pair in zip(two, three, strict=False)
        ]
        if not self._masks:
            self._asleep = _NORMS

    def is_random(self) -> bool:
        outputs = (self.forward(self._network.module, self._network.example(4), 0, sample) for sample in (0, 1))
        return bool(self._masks) or not torch.equal(*outputs)

    @property
    def has_masks(self) -> bool:
        return bool(self._masks)

    @torch.no_grad()
    def forward(self, run: Callable[[Tensor], Tensor], x: Tensor, seed: int, sample: int) -> Tensor:
        """One sample's output. `run` calls the network's module."""
        calls = 0

        def drop(function: Callable[..., Tensor], values: Tensor, p: float) -> Tensor:
            nonlocal calls
            known = self._masks[calls] if calls < len(self._masks) else None
            calls += 1
            shape = known or (1, *values.shape[1:])
            if function in _ALPHA:
                return _alpha(function, values, p, shape, derive(seed, sample, calls))
            if function in _CHANNELWISE:
                shape = (*shape[:2], *[1] * (len(shape) - 2))
            keep = stream(seed, "dropout", sample, calls).random(shape) >= p
            return values * values.new_tensor(keep / (1 - p) if p < 1 else keep)

        with self._awake(drop), seeded(seed, "noise", sample, device=x.device):
            return run(x)

    def _shapes(self, rows: int) -> list[tuple[int, ...]]:
        shapes = []

        def note(function: Callable[..., Tensor], values: Tensor, p: float) -> Tensor:
            shapes.append(tuple(values.shape))
            return values

        with torch.no_grad(), self._awake(note), seeded(0, device=self._network.device):
            self._network.module(self._network.example(rows))
        return shapes

    @contextmanager
    def _awake(self, drop: Callable[..., Tensor]) -> Iterator[None]:
        module = self._network.module.train()
        for layer in module.modules():
            if isinstance(layer, self._asleep):
                layer.eval()
        try:
            with Intercept(drop, frozen_norms=True):
                yield
        finally:
            module.eval()


def _alpha(function: Callable[..., Tensor], values: Tensor, p: float, shape: tuple[int, ...], seed: int) -> Tensor:
    """Alpha dropout is affine for a given mask, so its values at 0 and 1 define it."""
    ends = []
    for value in (0.0, 1.0):
        with seeded(seed):
            ends.append(function(torch.full(shape, value), p, True).to(values))
    return ends[0] + values * (ends[1] - ends[0])


class Intercept(TorchFunctionMode):
    """Hands every active dropout call to `drop`, as (function, values, p)."""

    def __init__(self, drop: Callable[..., Tensor], frozen_norms: bool) -> None:
        super().__init__()
        self._drop, self._frozen_norms = drop, frozen_norms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # torch.nn.functional passes all but the tensors by name.
        if func in (F.dropout, *_CHANNELWISE, *_ALPHA) and kwargs["training"] and kwargs["p"] > 0:
            dropped = self._drop(func, args[0], kwargs["p"])
            return args[0].copy_(dropped) if kwargs["inplace"] else dropped
        if self._frozen_norms and func is F.batch_norm and args[1] is not None:
            kwargs = {**kwargs, "training": False}
        return func(*args, **kwargs)

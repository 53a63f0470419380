"""The optimiser of one worker in the loop engine: SGD or AdamW in torch's fused kernels, or the user's own."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from feduq.errors import FeduqError
from feduq.federation.protocol import LocalTraining
from feduq.worker.engine import Momentum, OptimizerFactory
from feduq.worker.fused_updates import adamw_step, sgd_step


class LocalOptimizer(Protocol):
    """Moves one worker's weights in place, over the steps of one round."""

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """Update the weights. One without a gradient is left alone."""

    def momentum(self) -> Momentum:
        """Return the state from which the worker's next round goes on."""


class FusedOptimizer:
    """Takes the steps of torch's SGD or AdamW through their kernels, and keeps its state under their names.

    For a small model, making torch's optimiser object and calling it costs more than the update itself.
    """

    def __init__(
        self, weights: Sequence[Tensor], rates: Sequence[float], plan: LocalTraining, kept: Momentum | None
    ) -> None:
        """`rates` holds each weight's share of the plan's rate."""
        self._weights, self._plan = weights, plan
        self._by_rate = {rate: [at for at, own in enumerate(rates) if own == rate] for rate in set(rates)}
        self._state: Momentum = {}
        for key, value in (kept or {}).items():
            weight = weights[int(key.partition(".")[0])]
            self._state[key] = (torch.empty_like(weight) if value.ndim else weight.new_empty(())).copy_(value)

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        for rate, places in self._by_rate.items():
            if not (moved := [at for at in places if gradients[at] is not None]):
                continue
            weights = [self._weights[at] for at in moved]
            # The fused kernels read a weight and its gradient in one order.
            grads = [_like(gradients[at], self._weights[at]) for at in moved]
            if self._plan.optimizer == "adamw":
                means, squares, steps = (self._slots(moved, name) for name in ("exp_avg", "exp_avg_sq", "step"))
                torch._foreach_add_(steps, 1)
                adamw_step(self._plan, weights, grads, means, squares, steps, rate)
            else:
                buffers = self._slots(moved, "momentum_buffer") if self._plan.momentum else []
                sgd_step(self._plan, weights, grads, buffers, rate)

    def momentum(self) -> Momentum:
        return {key: value.contiguous() for key, value in self._state.items()}

    def _slots(self, places: list[int], name: str) -> list[Tensor]:
        """Return that part of the state for the weights at those places. It begins as zeros."""
        keys = [f"{at}.{name}" for at in places]
        for at, key in zip(places, keys, strict=True):
            if key not in self._state:
                weight = self._weights[at]
                self._state[key] = weight.new_zeros(()) if name == "step" else torch.zeros_like(weight)
        return [self._state[key] for key in keys]


class UserOptimizer:
    """The optimiser that the user's function makes, at the round's share of its rate."""

    def __init__(
        self, factory: OptimizerFactory, weights: list[nn.Parameter], plan: LocalTraining, kept: Momentum | None
    ) -> None:
        self._weights, self._optimizer = weights, factory(weights)
        if kept is not None:
            self._optimizer.load_state_dict({**self._optimizer.state_dict(), "state": _nested(kept)})
        for group in self._optimizer.param_groups:
            group["lr"] = group["lr"] * plan.lr_factor

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        self._optimizer.step()

    def momentum(self) -> Momentum:
        return _flat(self._optimizer.state_dict()["state"])


def _like(gradient: Any, weight: Tensor) -> Tensor:
    """Return the gradient as a dense tensor that lies in memory as its weight does."""
    if gradient.is_sparse:
        gradient = gradient.to_dense()
    return gradient if gradient.stride() == weight.stride() else torch.empty_like(weight).copy_(gradient)


def _flat(state: dict[int, dict[str, Any]]) -> Momentum:
    """Flatten an optimiser's state into tensors by name.

    The user's own optimiser may count its steps in plain numbers, whose names are marked with a #.
    """
    flat = {}
    for weight, slots in state.items():
        for name, value in slots.items():
            if isinstance(value, torch.Tensor):
                flat[f"{weight}.{name}"] = value
            elif isinstance(value, int | float):
                flat[f"{weight}.{name}#"] = torch.from_numpy(np.array(value))
            elif value is not None:
                raise FeduqError(f'keep_momentum keeps tensors and numbers, but the optimiser\'s "{name}" is neither.')
    return flat


def _nested(flat: Momentum) -> dict[int, dict[str, Any]]:
    """Rebuild the optimiser's state that `_flat` flattened."""
    state: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        weight, _, name = key.partition(".")
        state.setdefault(int(weight), {})[name.removesuffix("#")] = value.item() if "#" in name else value.clone()
    return state

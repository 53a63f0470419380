"""Finding out, by trial against plain PyTorch, whether a network can be run stacked."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from feduq.errors import cause
from feduq.models.dropout import Intercept
from feduq.models.layout import State
from feduq.models.network import Network
from feduq.models.stacked import Stacked, Step, quietly
from feduq.seeds import seeded

T = TypeVar("T")


@dataclass(frozen=True)
class Stackable:
    obstacle: str | None = None
    pads: bool = False  # padding a short batch changes nothing: the rows do not affect each other


def _once(trial: Callable[[Network], T]) -> Callable[[Network], T]:
    results: WeakKeyDictionary[Network, T] = WeakKeyDictionary()
    return lambda network: results[network] if network in results else results.setdefault(network, trial(network))


@_once
@torch.enable_grad()
def for_training(network: Network) -> Stackable:
    try:
        trial = _Trial(network)
        if trial.is_random():
            # Noise other than dropout cannot be compared, so no more than necessary is assumed.
            trial.stacked(True, (6, 6))
            return Stackable(trial.mismatch(False, (6, 6)))
        if trial.mismatch(True, (6, 4), forgiving=True) is None:
            return Stackable(pads=True)
        return Stackable(trial.mismatch(True, (6, 6)))
    except Exception as error:
        return Stackable(_obstacle(network, error))


@_once
def for_prediction(network: Network) -> bool:
    try:
        with torch.no_grad():
            return _Trial(network).mismatch(False, (2, 2)) is None
    except Exception:
        return False


def _obstacle(network: Network, error: Exception) -> str:
    if any(isinstance(layer, nn.RNNBase) for layer in network.module.modules()):
        return "recurrent layers cannot run side by side"
    return f"the model cannot run side by side ({cause(error)[:160]})"


class _Trial:
    """Two networks with different weights and rows, on a copy of the module."""

    def __init__(self, network: Network) -> None:
        self._layout, self._module = network.layout, network.copy()
        for layer in self._module.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        self._states = State.stack([network.sample_state] * 2)
        with seeded(0, device=network.device):
            # Weights that start at zero would hide the layers behind them.
            learnt = self._states.floats[:, : self._layout.trainable]
            learnt += 0.01 * torch.randn_like(learnt)
        self._x = network.example(12).unflatten(0, (2, 6))
        self._gradients = torch.is_grad_enabled()

    def is_random(self) -> bool:
        return not torch.equal(self.plain(True, 0, 6, seed=0)[0], self.plain(True, 0, 6, seed=1)[0])

    def mismatch(self, training: bool, rows: tuple[int, int], forgiving: bool = False) -> str | None:
        try:
            stacked = self.stacked(training, rows)
        except RuntimeError:
            if not forgiving:
                raise
            return "it fails on padded batches"
        for place, count in enumerate(rows):
            for got, wanted, tolerance in zip(
                stacked[place], self.plain(training, place, count), (1e-3, 1e-3, 0, 3e-2), strict=False
            ):
                if not (got - wanted).float().norm() <= tolerance * (wanted.float().norm() + 1e-3):
                    return "the model gives other results when it runs side by side"
        return None

    def plain(self, training: bool, place: int, rows: int, seed: int = 0) -> list[Tensor]:
        """The outputs, the float and integer buffers after them, and the gradient."""
        layout, module = self._layout, self._module.train(training)
        layout.write(module, self._states[place])
        with seeded(seed, device=self._x.device), _without_dropout():
            outputs = module(self._x[place, :rows].clone())
        after = layout.read(module)
        gradient = self._gradient(outputs, [module.get_parameter(entry.name) for entry in layout.learnt], ())
        return [outputs.detach(), after.floats[layout.trainable : layout.moving], after.integers, *gradient]

    def stacked(self, training: bool, rows: tuple[int, int]) -> list[list[Tensor]]:
        layout, x = self._layout, self._x[:, : rows[0]].clone()
        tensors = {name: view.clone() for name, view in layout.views(self._states).items()}
        weights = [tensors[entry.name].requires_grad_() for entry in layout.learnt]
        real = (torch.arange(rows[0]) < torch.tensor(rows)[:, None]).to(x.device, torch.float32)
        step = Step(real if rows[1] < rows[0] else None)
        with seeded(0, device=x.device), _without_dropout(), quietly():
            outputs = Stacked(self._module.train(training), layout)(tensors, x, step)
            gradient = self._gradient(outputs * real.unsqueeze(2), weights, (2,))
        after = layout.pack(tensors, (2,))
        parts = [after.floats[:, layout.trainable : layout.moving], after.integers, *gradient]
        return [[outputs[place, :count].detach(), *(p[place] for p in parts)] for place, count in enumerate(rows)]

    def _gradient(
        self, outputs: Tensor, weights: list[Tensor] | list[nn.Parameter], lead: tuple[int, ...]
    ) -> list[Tensor]:
        if not self._gradients:
            return []
        parts = torch.autograd.grad(outputs.square().sum(), weights, materialize_grads=True)
        return [torch.cat([part.reshape(*lead, -1) for part in parts], -1)]


def _without_dropout() -> AbstractContextManager[object]:
    return Intercept(lambda function, values, p: values, frozen_norms=False)

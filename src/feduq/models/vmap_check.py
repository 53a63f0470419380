"""Testing whether a network can run stacked under vmap, by comparing the results with plain PyTorch's."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.backends import cuda, cudnn

from feduq.errors import cause
from feduq.models.fixed_dropout import DropoutStreams, without_dropout
from feduq.models.network import Network
from feduq.models.vmap_forward import Stacked, Step, quietly
from feduq.models.weight_layout import State
from feduq.seeds import seeded

T = TypeVar("T")


@dataclass(frozen=True)
class Stackable:
    """Whether and how a network can train stacked. `obstacle` says why it cannot, and is None if it can."""

    obstacle: str | None = None
    pads: bool = False  # padding a short batch changes nothing: the rows do not affect each other
    noisy: bool = False  # it draws from torch's generator, which the networks of a stack share


@dataclass(frozen=True)
class _Result:
    """The outputs, state and gradients of one network after a test pass."""

    outputs: Tensor
    state: State  # after the pass
    gradients: list[Tensor]


def _once(check: Callable[[Network], T]) -> Callable[[Network], T]:
    """Cache a check's result for each network, without keeping the network alive."""
    results: WeakKeyDictionary[Network, T] = WeakKeyDictionary()
    return lambda network: results[network] if network in results else results.setdefault(network, check(network))


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in full float32 for the block. With TF32, a GPU rounds a convolution's inputs to three digits."""
    backends: list[Any] = [cuda.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as undo:
        # torch has an older switch too, and raises an error in a module that reads it while the two disagree.
        if all(backend.fp32_precision == "tf32" for backend in backends[1:]):
            undo.callback(setattr, cudnn, "allow_tf32", True)
            cudnn.allow_tf32 = False
        for backend in backends:
            undo.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


@_once
@torch.enable_grad()
@without_tf32()
def for_training(network: Network) -> Stackable:
    """Test whether the network trains stacked with the same outputs, gradients and buffers as it does alone."""
    if any(weight._backward_hooks for weight in network.module.parameters()):
        return Stackable("its weights have gradient hooks")
    try:
        # Some models treat a large batch in parts, so a small network gets a real one.
        rows, short = (36, 19) if network.work.values < 20_000 else (6, 4)
        probe = _Probe(network, rows)
        if effect := probe.side_effect(True):
            return Stackable(effect)
        noisy = probe.draws() or any(
            isinstance(m, nn.MultiheadAttention) and m.dropout > 0 for m in network.module.modules()
        )
        if noisy and probe.is_random():
            # Noise other than dropout cannot be compared, so no more than necessary is assumed.
            return Stackable(probe.mismatch(False, rows), noisy=True)
        try:
            pads = probe.mismatch(True, short) is None
        except RuntimeError:
            pads = False
        return Stackable(None if pads else probe.mismatch(True, rows), pads, noisy)
    except Exception as error:
        if any(isinstance(layer, nn.RNNBase) for layer in network.module.modules()):
            return Stackable("recurrent layers cannot run side by side")
        return Stackable(f"the model cannot run side by side ({cause(error)[:160]})")


@_once
@torch.no_grad()
@without_tf32()
def for_prediction(network: Network) -> bool:
    """Test whether the network, in evaluation mode, gives the same outputs stacked as it does alone."""
    try:
        probe = _Probe(network, 2)
        return not probe.side_effect(False) and not probe.mismatch(False, 2)
    except Exception:
        return False


@torch.enable_grad()
def trains_in_bfloat16(network: Network, stacked: bool) -> bool:
    """Test whether a training pass in bfloat16, stacked or plain, runs and gives finite outputs."""
    try:
        with torch.autocast(network.device.type, torch.bfloat16):
            probe = _Probe(network, 3)
            return bool((probe.stacked(True, 3)[0] if stacked else probe.plain(True, 0, 3)).outputs.isfinite().all())
    except Exception:
        return False


class _Probe:
    """Runs two networks with different weights and rows, stacked or one at a time, on a copy of the module."""

    def __init__(self, network: Network, rows: int) -> None:
        self._layout, self._module, self._rows = network.layout, network.copy(), rows
        for layer in self._module.modules():
            if isinstance(layer, nn.MultiheadAttention):
                layer.dropout = 0.0
        self._states = State.stack([network.sample_state] * 2)
        with seeded(0, device=network.device):
            # Weights that start at zero would hide the layers behind them.
            learnt = self._states.floats[:, : self._layout.trainable]
            learnt += 0.01 * torch.rand_like(learnt) - 0.005
        self._x = network.example(2 * rows).unflatten(0, (2, rows))

    def side_effect(self, training: bool) -> str | None:
        """Describe what a pass does beside computing, or return None if it does nothing else.

        A stack would do such a thing once for all its networks.
        """
        layout, module = self._layout, self._module.train(training)

        def python_state() -> list[Any]:
            values = [(key, value) for layer in module.modules() for key, value in vars(layer).items()]
            attributes = [
                (k, id(v) if isinstance(v, Tensor) else v) for k, v in values if isinstance(v, Tensor | int | float)
            ]
            return [attributes, random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]]  # noqa: NPY002

        layout.write(module, self._states[0])
        with seeded(0, device=self._x.device):
            before = python_state()
            module(self._x[0, :3].clone())
            if python_state() != before:
                return "the model keeps state of its own, or draws from Python's or numpy's generator"
        after, start, learnt = layout.read(module, frozen=True), self._states[0], slice(layout.trainable)
        same = after.frozen.equal(start.frozen) and after.floats[learnt].equal(start.floats[learnt])
        return None if same else "the model changes its own weights as it runs"

    def draws(self) -> bool:
        """Return whether a stacked training pass draws from torch's generator. Off the CPU, it is assumed to."""
        tensors = {name: view.clone() for name, view in self._layout.views(self._states).items()}
        step = Step(masks=DropoutStreams([0, 1]))
        with seeded(0, device=self._x.device), quietly(), torch.no_grad():
            before = torch.get_rng_state()
            Stacked(self._module.train(), self._layout)(tensors, self._x[:, :2].clone(), step)
            return self._x.device.type != "cpu" or not torch.equal(before, torch.get_rng_state())

    def is_random(self) -> bool:
        """Return whether the outputs in training depend on the seed even without dropout."""
        return not torch.equal(*(self.plain(True, 0, self._rows, seed).outputs for seed in (0, 1)))

    def mismatch(self, training: bool, second_rows: int) -> str | None:
        """Return the obstacle if the stacked and the plain results differ, and otherwise None.

        The second network has `second_rows` rows, and padding after them.
        """
        running = slice(self._layout.trainable, None)
        for place, got in enumerate(self.stacked(training, second_rows)):
            wanted = self.plain(training, place, len(got.outputs))
            # A gradient that is zero but for rounding, such as a bias's before BatchNorm, is held to the others' size.
            floor = 1e-3 * max((float(gradient.norm()) for gradient in wanted.gradients), default=0)
            if not (
                _close(got.outputs, wanted.outputs, 1e-3)
                and _close(got.state.floats[running], wanted.state.floats[running], 1e-3)
                and torch.equal(got.state.integers, wanted.state.integers)
                and all(_close(a, b, 0.05, floor) for a, b in zip(got.gradients, wanted.gradients, strict=True))
            ):
                return "the model gives other results when it runs side by side"
        return None

    def plain(self, training: bool, place: int, rows: int, seed: int = 0) -> _Result:
        layout, module = self._layout, self._module.train(training)
        layout.write(module, self._states[place])
        with seeded(seed, device=self._x.device), without_dropout():
            outputs = module(self._x[place, :rows].clone())
        gradients = probe_gradients(outputs, layout.learnt_weights(module))
        return _Result(outputs.detach(), layout.read(module), gradients)

    def stacked(self, training: bool, second_rows: int) -> list[_Result]:
        layout, x, rows = self._layout, self._x.clone(), (self._rows, second_rows)
        tensors = {name: view.clone() for name, view in layout.views(self._states).items()}
        weights = [tensors[entry.name].requires_grad_() for entry in layout.learnt]
        real = (torch.arange(self._rows) < torch.tensor(rows)[:, None]).to(x.device, torch.float32)
        with seeded(0, device=x.device), without_dropout(), quietly():
            outputs = Stacked(self._module.train(training), layout)(tensors, x, Step(None if real.all() else real))
            gradients = probe_gradients(outputs * real.unsqueeze(2), weights)
        after = layout.pack(tensors, (2,))
        return [_Result(outputs[at, :n].detach(), after[at], [g[at] for g in gradients]) for at, n in enumerate(rows)]


def probe_gradients(outputs: Tensor, weights: list[Any]) -> list[Tensor]:
    """Return each weight's gradient of the sum of squared outputs, or an empty list if gradients are off."""
    if not torch.is_grad_enabled():
        return []
    return [own.to_dense() for own in torch.autograd.grad(outputs.square().sum(), weights, materialize_grads=True)]


def _close(got: Tensor, wanted: Tensor, share: float, floor: float = 1e-3) -> bool:
    return bool((got - wanted).norm() <= share * (wanted.norm() + floor))

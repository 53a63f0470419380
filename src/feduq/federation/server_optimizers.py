"""The server optimisers, which turn a round's combined update into a step of the model.

Muon (Jordan et al. 2024) is Nesterov momentum, with each hidden layer's step orthogonalised.
Skewed workers pull a layer mostly along a few directions, which tell their own classes from all others. Giving every
direction the same length lets the rest be learnt in as few rounds. Each layer's step keeps its norm, so it follows the
workers' schedule of rates.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shapes = Sequence[tuple[int, ...]]  # of the trainable tensors, in the order in which a delta holds them


class ServerOptimizer(NamedTuple):
    """A server optimiser: the direction in which it moves the weights, and its default rate."""

    # Maps the delta [trainable], the member's state and the shapes to the change of the weights at a rate of 1. It puts
    # its new state into the dict, which is empty in the first round and which a checkpoint holds.
    direction: Callable[[Tensor, dict[str, Tensor], Shapes], Tensor]
    default_lr: float
    # The workers go only part of the way, and it lengthens their steps by its rate. So their default rate is divided
    # by that, and multiplied by it again in a run without a server step.
    extrapolates: bool = False


SERVER_SGD = ServerOptimizer(lambda delta, state, shapes: delta, default_lr=1.0)


_MOMENTUM = 0.9


def _momentum(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["velocity"] = _MOMENTUM * state.get("velocity", 0) + delta
    return state["velocity"]


# Momentum carries a steady delta ten times as far, and the workers' rates are chosen for plain averaging.
SERVER_MOMENTUM = ServerOptimizer(_momentum, default_lr=0.3)


_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _adam(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["steps"] = state.get("steps", torch.tensor(0)) + 1
    state["mean"] = _BETAS[0] * state.get("mean", 0) + (1 - _BETAS[0]) * delta
    state["square"] = _BETAS[1] * state.get("square", 0) + (1 - _BETAS[1]) * delta.square()
    first, second = (1 - beta ** int(state["steps"]) for beta in _BETAS)  # the corrections of the bias toward zero
    return state["mean"] / first / ((state["square"] / second).sqrt() + _EPSILON)


SERVER_ADAM = ServerOptimizer(_adam, default_lr=0.01)


_MUON_MOMENTUM = 0.6
_HEAD_SHARE = 0.1  # of its step that the last layer takes, since that is where the workers disagree most
_DAMPING = 1e-3  # of the largest singular value; far smaller ones are rounding errors, and stay small


def _muon(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["velocity"] = _MUON_MOMENTUM * state.get("velocity", 0) + delta
    steps = list((delta + _MUON_MOMENTUM * state["velocity"]).split([math.prod(shape) for shape in shapes]))
    matrices = [at for at, shape in enumerate(shapes) if len(shape) > 1]
    for at in matrices[:-1]:
        steps[at] = _orthogonalised(steps[at].view(shapes[at][0], -1)).flatten()
    for at in matrices[-1:]:
        steps[at] = _HEAD_SHARE * steps[at]
    return torch.cat(steps)


def _orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values made about equal, and with its Frobenius norm as it was."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalised(matrix.T).T
    # Apple's MPS has no float64.
    wide = (matrix.cpu() if matrix.is_mps else matrix).double()
    if not wide.any() or not wide.isfinite().all():
        return matrix
    squares, vectors = torch.linalg.eigh(wide @ wide.T)
    values = squares.clamp(min=0).sqrt()
    result = (vectors / (values + _DAMPING * values[-1])) @ (vectors.T @ wide)
    return (result * (wide.norm() / result.norm())).to(matrix.dtype).to(matrix.device)


SERVER_MUON = ServerOptimizer(_muon, default_lr=3.0, extrapolates=True)


SERVER_OPTIMIZERS = {"sgd": SERVER_SGD, "momentum": SERVER_MOMENTUM, "adam": SERVER_ADAM, "muon": SERVER_MUON}


def extrapolation(name: str, server_lr: float) -> float:
    """Return the factor by which the server optimiser of that name lengthens the workers' steps on purpose."""
    return server_lr if SERVER_OPTIMIZERS[name].extrapolates else 1.0

"""Muon (Jordan et al. 2024) at the coordinator: Nesterov momentum, with each hidden layer's step orthogonalised.

Skewed workers pull a layer mostly along a few directions, which tell their own classes from all others. Giving every
direction the same length lets the rest be learnt in as few rounds. Each layer's step keeps its norm, so it follows the
workers' schedule of rates.
"""

import math

import torch
from torch import Tensor

from feduq.federation.server_optimizers.server_optimizer import ServerOptimizer, Shapes

_MOMENTUM = 0.6
_HEAD_SHARE = 0.1  # of its step that the last layer takes, since that is where the workers disagree most
_DAMPING = 1e-3  # of the largest singular value; far smaller ones are rounding errors, and stay small


def _direction(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["velocity"] = _MOMENTUM * state.get("velocity", 0) + delta
    steps = list((delta + _MOMENTUM * state["velocity"]).split([math.prod(shape) for shape in shapes]))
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
    if not (wide := matrix.double()).any() or not wide.isfinite().all():
        return matrix
    squares, vectors = torch.linalg.eigh(wide @ wide.T)
    values = squares.clamp(min=0).sqrt()
    result = (vectors / (values + _DAMPING * values[-1])) @ (vectors.T @ wide)
    return (result * (wide.norm() / result.norm())).to(matrix)


SERVER_MUON = ServerOptimizer(_direction, default_lr=3.0, extrapolates=True)

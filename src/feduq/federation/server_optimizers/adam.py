"""FedAdam (Reddi et al.): `torch.optim.Adam` with its default betas and epsilon, at the coordinator."""

import torch
from torch import Tensor

from feduq.federation.server_optimizers.server_optimizer import ServerOptimizer, Shapes

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _direction(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["steps"] = state.get("steps", torch.tensor(0)) + 1
    state["mean"] = _BETAS[0] * state.get("mean", 0) + (1 - _BETAS[0]) * delta
    state["square"] = _BETAS[1] * state.get("square", 0) + (1 - _BETAS[1]) * delta.square()
    first, second = (1 - beta ** int(state["steps"]) for beta in _BETAS)  # the corrections of the bias toward zero
    return state["mean"] / first / ((state["square"] / second).sqrt() + _EPSILON)


SERVER_ADAM = ServerOptimizer(_direction, default_lr=0.01)

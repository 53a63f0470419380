"""FedAvgM (Hsu et al.): `torch.optim.SGD` with momentum, at the coordinator."""

from torch import Tensor

from feduq.federation.server_optimizers.server_optimizer import ServerOptimizer, Shapes

_MOMENTUM = 0.9


def _direction(delta: Tensor, state: dict[str, Tensor], shapes: Shapes) -> Tensor:
    state["velocity"] = _MOMENTUM * state.get("velocity", 0) + delta
    return state["velocity"]


# Momentum carries a steady delta ten times as far, and the workers' rates are chosen for plain averaging.
SERVER_MOMENTUM = ServerOptimizer(_direction, default_lr=0.3)

"""Turning draws of the trainable weights into whole networks."""

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import Run
from feduq.federation.traffic import Cost
from feduq.methods.fedavg import Fitted
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.seeds import stream
from feduq.statistics.batch_norm_sums import BatchNormSums

_ROWS = 4096  # over all workers: enough for BatchNorm's statistics, at a small share of an epoch's cost


def normal(coordinator: Coordinator, purpose: str, width: int) -> Tensor:
    """[samples, width] standard normal numbers."""
    noise = stream(coordinator.settings.seed, purpose).standard_normal((coordinator.settings.samples, width), "f")
    return torch.from_numpy(noise).to(coordinator.network.device)


def drawn(coordinator: Coordinator, trained: Fitted, collected: Run, mean: State, offsets: Tensor) -> Fitted:
    """The posterior whose draws are `mean` plus each row of `offsets`, [samples, trainable]."""
    draws, cost = State.stack([mean] * len(offsets)), trained.cost + collected.cost
    draws.floats[:, : offsets.shape[1]] += offsets
    if coordinator.network.batch_norms:
        cost += refresh_batch_norm(coordinator, draws)
    return Fitted(Posterior(mean[None], draws), cost, trained.norms or collected.norms)


def refresh_batch_norm(coordinator: Coordinator, draws: State) -> Cost:
    """Statistics that were gathered under other weights do not fit a draw, so the workers measure them anew."""
    share = min(1.0, _ROWS / sum(coordinator.row_counts.values()))
    sums, cost = coordinator.total(BatchNormSums(draws, share, coordinator.settings.seed))
    views = coordinator.network.layout.views(draws)
    for layer, values in sums.items():
        count, first, second = values.unbind(1)  # [samples, channels] each
        prefix = f"{layer}." if layer else ""
        if f"{prefix}running_mean" in views and count.min() > 1:
            views[f"{prefix}running_mean"].copy_(first / count)
            views[f"{prefix}running_var"].copy_(((second - first**2 / count) / (count - 1)).clamp(min=0))
    return cost

"""Statistics that need the network. Each takes the arguments of its request, and gives a function of the worker."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from feduq.federation.protocol import Statistic
from feduq.models.layout import State
from feduq.models.network import Network
from feduq.seeds import seeded, stream
from feduq.worker.pool import Pool

Measure = Callable[[str], Statistic]


def batch_norm(network: Network, pool: Pool, states: State, share: float, seed: int) -> Measure:
    """For each state and BatchNorm layer, [3, channels]: the count, sum and sum of squares of its input."""
    module, layers = network.module, network.batch_norms.items()

    def note(sums: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        variance, mean = (part.double() for part in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
        sums += x.numel() // x.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

    @torch.no_grad()
    def measure(worker: str) -> Statistic:
        rows = stream(seed, worker, "batch norm").permutation(pool.training[worker])
        rows = rows[: max(2, round(share * len(rows)))] if len(rows) > 1 else rows[:0]
        module.eval()
        result = {}
        for name, layer in layers:
            layer.train()
            result[name] = states.floats.new_zeros((len(states), 3, layer.num_features), dtype=torch.float64)
        for sample in range(len(states)):
            network.layout.write(module, states[sample])
            hooks = [m.register_forward_pre_hook(partial(note, result[name][sample])) for name, m in layers]
            with seeded(seed, worker, sample, device=network.device):
                for x, _ in pool.batches(rows, 128):
                    module(x)
            for hook in hooks:
                hook.remove()
        return result

    return measure


STATISTICS: dict[str, Callable[..., Measure]] = {"batch_norm": batch_norm}

"""The sums from which BatchNorm's statistics are measured anew for other weights."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from feduq.federation.queries import Statistic, WorkerData
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.seeds import seeded, stream


@dataclass(frozen=True)
class BatchNormSums(Statistic[dict[str, Tensor]]):
    """Sums the input of each BatchNorm layer under each of several sets of weights.

    The reply holds, for each layer, the count, the sum and the sum of squares: [states, 3, channels].

    As in training, a layer normalises by its own batch. So the input of later layers depends a little on which rows
    share a batch, and only the sums of the first layer are the same for every split of the rows.
    """

    row_set = "training"

    states: State
    share: float  # of the rows, drawn at random
    seed: int

    def zero(self, network: Network) -> dict[str, Tensor]:
        layers, count = network.batch_norms.items(), len(self.states)
        return {name: torch.zeros(count, 3, layer.num_features, dtype=torch.float64) for name, layer in layers}

    @torch.no_grad()
    def compute(self, worker: WorkerData) -> dict[str, Tensor]:
        network, places = worker.get_network(), stream(self.seed, worker.name, "batch norm").permutation(worker.places)
        places = places[: max(2, worker.min_rows, round(self.share * len(places)))]
        result, layers = self.zero(network), network.batch_norms
        network.module.eval()
        for layer in layers.values():
            layer.train(len(places) > 1)  # one row cannot be normalised by itself
        for sample in range(len(self.states)):
            network.layout.write(network.module, self.states[sample])
            with ExitStack() as hooks, seeded(self.seed, worker.name, sample, device=network.device):
                for name, layer in layers.items():
                    hooks.enter_context(layer.register_forward_pre_hook(partial(_accumulate, result[name][sample])))
                for x, _ in worker.get_encoded().batches(places, 128):
                    network.module(x)
        return result


def _accumulate(sums: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    x = inputs[0]
    variance, mean = (part.cpu().double() for part in torch.var_mean(x, [0, *range(2, x.ndim)], correction=0))
    sums += x.numel() // x.shape[1] * torch.stack([torch.ones_like(mean), mean, variance + mean**2])

"""What a method leaves behind, and how that becomes several outputs for each row."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from feduq.models.dropout import FixedDropout
from feduq.models.layout import State
from feduq.models.network import Network
from feduq.seeds import seeded

_VALUES = 2**22  # alive in one forward pass


@dataclass(frozen=True)
class Posterior:
    members: State  # [M]
    draws: State | None = None  # [S] weights that predict in the members' place
    dropout_samples: int = 0
    seed: int = 0  # of the dropout masks

    @property
    def weights(self) -> State:
        return self.members if self.draws is None else self.draws

    def to(self, device: torch.device) -> "Posterior":
        draws = None if self.draws is None else self.draws.to(device)
        return replace(self, members=self.members.to(device), draws=draws)

    def __len__(self) -> int:
        return self.dropout_samples or len(self.weights)


class Sampler:
    def __init__(self, network: Network, posterior: Posterior) -> None:
        self.network, self.posterior = network, posterior

    @property
    def rows_at_once(self) -> int:
        outputs = 8 * len(self.posterior) * self.network.schema.outputs  # several float64 copies are made
        return max(1, _VALUES // max(self.network.work.values, outputs))

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """[S, N, outputs] for at most `rows_at_once` rows of network input."""
        network, posterior = self.network, self.posterior
        outputs = []
        for sample in range(len(posterior)):
            # Each pass gets a fresh state and input, since a module may change either in place.
            network.layout.write(network.module, posterior.weights[0 if posterior.dropout_samples else sample])
            if posterior.dropout_samples:
                outputs.append(self._dropout.forward(x.clone(), posterior.seed, sample))
            else:
                with seeded(posterior.seed, "noise", sample, device=x.device):
                    outputs.append(network.module.eval()(x.clone()))
        return torch.stack(outputs)

    @cached_property
    def _dropout(self) -> FixedDropout:
        return FixedDropout(self.network)

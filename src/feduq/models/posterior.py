"""What a method leaves behind, and how that becomes several outputs for each row."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from feduq.models.dropout import FixedDropout
from feduq.models.layout import State
from feduq.models.network import RUNNING, Network
from feduq.models.stackable import for_prediction
from feduq.models.stacked import Stacked, quietly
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
        self._stacked = Stacked(network.module, network.layout) if for_prediction(network) else None

    @property
    def rows_at_once(self) -> int:
        outputs = 8 * len(self.posterior) * self.network.schema.outputs  # several float64 copies are made
        return max(1, _VALUES // max(self.network.work.values, outputs))

    def outputs(self, x: Any) -> Iterator[Tensor]:
        """[S, some rows, outputs] on the CPU, for rows as they were read."""
        schema, step = self.network.schema, self.rows_at_once
        for start in range(0, len(x), step):
            yield self(schema.feed(schema.store(x[start : start + step]).to(self.network.device))).cpu()

    @torch.no_grad()
    def __call__(self, x: Tensor) -> Tensor:
        """[S, N, outputs] for at most `rows_at_once` rows of network input."""
        network, posterior = self.network, self.posterior
        with RUNNING, seeded(posterior.seed, "noise", device=x.device), quietly():
            network.module.eval()
            if posterior.dropout_samples:
                run = partial(self._run, posterior.members[:1], stacked=self._dropout.has_masks)
                samples = range(posterior.dropout_samples)
                return torch.cat([self._dropout.forward(run, x, posterior.seed, sample) for sample in samples])
            # Few rows leave room for many members in one pass.
            step = max(1, _VALUES // (len(x) * network.work.values + network.layout.trainable))
            return torch.cat([self._run(posterior.weights[at : at + step], x) for at in range(0, len(posterior), step)])

    def _run(self, states: State, x: Tensor, stacked: bool = True) -> Tensor:
        """Every pass gets its own buffers and input, since a module may change either in place."""
        network, layout = self.network, self.network.layout
        shape = (len(states), len(x), network.schema.outputs)  # a model's squeeze() drops a single row's dimension
        if stacked and self._stacked:
            tensors = layout.views(states)
            tensors |= {entry.name: tensors[entry.name].clone() for entry in layout.running + layout.integers}
            return self._stacked(tensors, x.expand(len(states), *x.shape).clone()).reshape(shape)
        outputs = []
        for place in range(len(states)):
            layout.write(network.module, states[place])
            outputs.append(network.module(x.clone()))
        return torch.stack(outputs).reshape(shape)

    @cached_property
    def _dropout(self) -> FixedDropout:
        return FixedDropout(self.network)

"""A method's posterior over the weights, and the sampler that turns it into several outputs for each row.

S counts the samples, M the members, N the rows, K the outputs and D the features.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feduq.models.fixed_dropout import FixedDropout
from feduq.models.inner_layers import joined_summaries, watching
from feduq.models.last_layer import tapped
from feduq.models.network import RUNNING, Network
from feduq.models.vmap_check import for_prediction
from feduq.models.vmap_forward import Stacked, quietly
from feduq.models.weight_layout import State
from feduq.seeds import seeded

_VALUES = 2**22  # alive in one forward pass
_LIGHT = 500_000  # multiplications a row


@dataclass(frozen=True)
class Posterior:
    """The weights that a method predicts with: its members, and draws or dropout samples if it has any.

    Its length is S, the number of predictions for each row.
    """

    members: State  # [M]
    draws: State | None = None  # [S] weights that predict in the members' place
    dropout_samples: int = 0
    seed: int = 0  # of the dropout masks
    cross: bool = False  # each member has left out one fold of the rows

    @cached_property
    def folds(self) -> list["Posterior"]:
        """Each member of a `cross` posterior by itself. Any other has none."""
        return [Posterior(self.members[m : m + 1]) for m in range(len(self.members) * self.cross)]

    @property
    def weights(self) -> State:
        """The states that predict: the draws, or without any the members."""
        return self.members if self.draws is None else self.draws

    def to(self, device: torch.device) -> "Posterior":
        """Return the posterior with its weights on the device."""
        draws = None if self.draws is None else self.draws.to(device)
        return replace(self, members=self.members.to(device), draws=draws)

    def __len__(self) -> int:
        return self.dropout_samples or len(self.weights)


class Pass(NamedTuple):
    """The outputs for a batch, and what the first member made of it on the way, or with folds each member."""

    outputs: Tensor  # [S, N, K]
    features: Tensor  # [1 or M, N, D]: what the last layer gets, or the outputs if there is no such layer
    layers: Tensor  # [1 or M, N, values]: the summaries of the inner layers, if they were asked for


class Sampler:
    """Runs a network under each sample of a posterior."""

    def __init__(self, network: Network, posterior: Posterior) -> None:
        self.network, self.posterior = network, posterior
        stacks = not network.looks_up and for_prediction(network)
        self._stacked = Stacked(network.module, network.layout) if stacks else None

    @property
    def rows_at_once(self) -> int:
        """The number of rows in a batch that keeps the memory of a forward pass bounded."""
        outputs = 8 * len(self.posterior) * self.network.schema.task.outputs  # several float64 copies are made
        return max(1, _VALUES // max(self.network.values_in_outputs, outputs))

    @property
    def is_light(self) -> bool:
        """Whether the network is the smaller part of a prediction's work, so that one core serves it."""
        passes = len(self.posterior.members if self._heads else self.posterior)
        return not self.network.schema.encoder.pretrained and passes * self.network.work.products <= _LIGHT

    def batches(self, x: Any) -> Iterator[Tensor]:
        """Yield the network's input on the device, `rows_at_once` at a time, from rows as they were read."""
        schema, step = self.network.schema, self.rows_at_once
        for start in range(0, len(x), step):
            yield schema.encoder.feed(schema.store(x[start : start + step]).to(self.network.device))

    def __call__(self, x: Tensor) -> Tensor:
        """Return each sample's outputs for a batch of input, [S, N, K]."""
        if self._heads:
            return self.with_features(x).outputs
        network, posterior = self.network, self.posterior
        with self._running():
            if posterior.dropout_samples:
                run = partial(self._run, posterior.members[:1], stacked=self._dropout.has_masks)
                samples = range(posterior.dropout_samples)
                return torch.cat([self._dropout.forward(run, x, posterior.seed, sample) for sample in samples])
            # Few rows leave room for many members in one pass.
            step = max(1, _VALUES // (len(x) * network.values_in_outputs + network.layout.trainable))
            return torch.cat([self._run(posterior.weights[at : at + step], x) for at in range(0, len(posterior), step)])

    def with_features(self, x: Tensor, layers: bool = False) -> Pass:
        """Return the outputs with the features, and with `layers` also the summaries of the inner layers."""
        posterior, inner, passes = self.posterior, self.network.inner_layers if layers else [], []
        for member in range(len(posterior.folds) or 1):
            with self._running(), tapped(self.network.head) as taps, watching(inner, taps):
                own = self._run(posterior.members[member : member + 1], x, taps=taps)
            features = taps[-1] if len(taps) > len(inner) else own
            passes.append((own, features.reshape(1, len(x), -1), joined_summaries(inner, taps, len(x))[None]))
        outputs, features, summaries = map(torch.cat, zip(*passes, strict=True))
        if self._heads:
            weight, *bias = self._heads
            outputs = features @ weight.mT + (bias[0][:, None] if bias else 0)
        return Pass(outputs if len(posterior) == len(outputs) else self(x), features, summaries)

    def gradient(self, x: Tensor, slopes: Tensor) -> Tensor:
        """Return the gradient of Σ slopes · outputs with respect to x. `slopes` is shaped as the outputs, [S, N, K].

        It takes one sample at a time, which bounds the memory.
        """
        network, posterior, total = self.network, self.posterior, torch.zeros_like(x)

        def back(slope: Tensor, x: Tensor) -> Tensor:
            with torch.enable_grad():
                outputs = network.module((leaf := x.clone().requires_grad_()).clone())
                return torch.autograd.grad(network.standard(outputs.reshape(slope.shape)), leaf, slope)[0]

        with self._running():
            for sample, slope in enumerate(slopes):
                network.layout.write(network.module, posterior.weights[0 if posterior.dropout_samples else sample])
                if posterior.dropout_samples:
                    total += self._dropout.forward(partial(back, slope), x, posterior.seed, sample)
                else:
                    total += back(slope, x)
        return total

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Lock the module and put it in evaluation mode, with gradients off and the generators seeded."""
        with RUNNING, torch.no_grad(), seeded(self.posterior.seed, "noise", device=self.network.device), quietly():
            self.network.module.eval()
            yield

    def _run(self, states: State, x: Tensor, stacked: bool = True, taps: list[Tensor] | None = None) -> Tensor:
        """Return the outputs under each of the states, [states, N, K].

        Every pass gets its own buffers and input, since a module may change either in place.
        """
        network, layout = self.network, self.network.layout
        shape = (len(states), len(x), network.schema.task.outputs)  # a model's squeeze() drops a single row's dimension
        if stacked and self._stacked:
            tensors = layout.views(states)
            tensors |= {entry.name: tensors[entry.name].clone() for entry in layout.running + layout.integers}
            return self._stacked(tensors, x.expand(len(states), *x.shape).clone(), taps=taps).reshape(shape)
        outputs = []
        for place in range(len(states)):
            layout.write(network.module, states[place])
            outputs.append(network.outputs(x.clone()))
        return torch.stack(outputs).reshape(shape)

    @cached_property
    def _heads(self) -> list[Tensor]:
        """The weight and bias of the draws' last layers, if the draws differ in nothing else.

        Then one pass through the other layers serves them all. Otherwise the list is empty.
        """
        draws, entries = self.posterior.draws, self.network.head_entries
        if draws is None or not entries or any(entry.part == "frozen" for entry in entries):
            return []
        for floats in draws.floats:
            differs = floats != self.posterior.members.floats[0]
            for entry in entries:
                differs[entry.span] = False
            if differs.any():
                return []
        return [entry.view(draws) for entry in entries]

    @cached_property
    def _dropout(self) -> FixedDropout:
        return FixedDropout(self.network)

"""Sending frozen weights by checksum. A site whose own model has them, or that got them before, needs no copy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from feduq.deploy.wire import QueryRequest
from feduq.federation.protocol import TrainRequest
from feduq.federation.queries import Query
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State, checksum


class FrozenWeightsMissing(Exception):
    """A site lacks frozen weights that a request names, so the coordinator asks again and encloses them."""


def map_states(value: Any, change: Callable[[State], State]) -> Any:
    """A request, a query or a dict of arguments, with every state in it changed."""
    if isinstance(value, State):
        return change(value)
    if isinstance(value, TrainRequest | QueryRequest | Query | Posterior):
        return type(value)(**map_states(vars(value), change))
    return {name: map_states(part, change) for name, part in value.items()} if isinstance(value, dict) else value


class FrozenWeightsSender:
    """The coordinator's side."""

    def __init__(self) -> None:
        self._checksums: dict[Tensor, Tensor] = {}  # a tensor is hashed by its identity

    def by_checksum(self, request: Any) -> tuple[Any, list[Tensor]]:
        """The request with a checksum in place of all frozen weights, and those weights."""
        named: dict[Tensor, Tensor] = {}

        def refer(state: State) -> State:
            if not (frozen := state.frozen).numel():
                return state
            if frozen not in self._checksums:
                self._checksums[frozen] = torch.tensor(list(checksum(frozen)), dtype=torch.uint8)
            return replace(state, frozen=named.setdefault(frozen, self._checksums[frozen]))

        return map_states(request, refer), list(named)


def with_frozen_weights(state: State, known: Mapping[bytes, Tensor]) -> State:
    """The site's side: the state with the weights that its checksum names."""
    if not state.frozen.numel():
        return state
    if (name := state.frozen.numpy().tobytes()) not in known:
        raise FrozenWeightsMissing
    return replace(state, frozen=known[name])

"""Sending a checksum in place of frozen weights.

A site whose own model has those weights, or that got them before, needs no copy.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor

from feduq.deploy.wire import QueryRequest
from feduq.federation.protocol import TrainRequest
from feduq.federation.queries import Query
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State, checksum


class FrozenWeightsMissing(Exception):
    """Raised when a site lacks frozen weights that a request names. The coordinator then resends it with them."""


def map_states(value: Any, change: Callable[[State], State]) -> Any:
    """Copy a request, a query or a dict of arguments, with `change` applied to every `State` in it."""
    if isinstance(value, State):
        return change(value)
    if isinstance(value, TrainRequest | QueryRequest | Query | Posterior):
        record: Any = value  # whose `vars` would also hold its cached properties
        return type(value)(**map_states({part.name: getattr(value, part.name) for part in fields(record)}, change))
    return {name: map_states(part, change) for name, part in value.items()} if isinstance(value, dict) else value


class FrozenWeightsSender:
    """Replaces frozen weights by their checksums at the coordinator, and computes each checksum only once."""

    def __init__(self) -> None:
        self._checksums: dict[Tensor, Tensor] = {}  # a tensor is hashed by its identity

    def by_checksum(self, request: Any) -> tuple[Any, list[Tensor]]:
        """Return the request with checksums in place of its frozen weights, and the weights that were replaced."""
        named: dict[Tensor, Tensor] = {}

        def refer(state: State) -> State:
            if not (frozen := state.frozen).numel():
                return state
            if frozen not in self._checksums:
                self._checksums[frozen] = torch.tensor(list(checksum(frozen)), dtype=torch.uint8)
            return replace(state, frozen=named.setdefault(frozen, self._checksums[frozen]))

        return map_states(request, refer), list(named)


def with_frozen_weights(state: State, known: Mapping[bytes, Tensor]) -> State:
    """Return the state with the frozen weights that its checksum names, out of those that the site has."""
    if not state.frozen.numel():
        return state
    if (name := state.frozen.numpy().tobytes()) not in known:
        raise FrozenWeightsMissing
    return replace(state, frozen=known[name])

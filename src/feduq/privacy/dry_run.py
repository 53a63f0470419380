"""Counting the steps that methods will ask for, by running them on workers that do nothing."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from feduq.federation.aggregators import Mean
from feduq.federation.coordinator import Coordinator, RunStore
from feduq.federation.protocol import Setup, TrainReply, TrainRequest, Workers
from feduq.federation.rounds import Run
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.privacy.budget import steps_asked
from feduq.progress import without_bars


def remaining_steps(coordinator: Coordinator, methods: Iterable[Callable[[Coordinator], object]]) -> Counter[str]:
    """Count the steps that the methods will still ask of each worker.

    Runs that the methods share count once, and rounds that a checkpoint holds do not count.
    """
    idle, store = _Idle(coordinator.network), coordinator.store and _ReadOnlyStore(coordinator.store)
    settings = replace(coordinator.settings, sync_threshold=None)
    done = {name: run for name, run in coordinator.runs.items() if run.finished}
    on_round = coordinator.on_round and (lambda *_: False)  # whether there is one decides which runs are shared
    dry_coordinator = replace(
        coordinator,
        workers=idle,
        settings=settings,
        watch=None,
        on_round=on_round,
        aggregator=Mean,
        store=store,
        runs=done,
    )
    with without_bars():
        for fit in methods:
            fit(dry_coordinator)
    return idle.steps


class _Idle(Workers):
    """Workers that count the steps asked of them, and reply with zeros."""

    def __init__(self, network: Network) -> None:
        self.steps, self._network = Counter[str](), network

    def train(self, request: TrainRequest) -> Iterator[TrainReply]:
        self.steps += steps_asked(request)
        layout, state = self._network.layout, self._network.sample_state[None]
        variance = torch.zeros_like(state.floats[:, : layout.trainable]) if request.plan.moments else None
        for assignment in {assignment.into: assignment for assignment in request.assignments}.values():
            upload = None if assignment.into is None else State(torch.zeros_like(state.floats), state.integers)
            yield TrainReply((assignment,), state.floats.new_zeros(1), upload, variance)

    def replies(self, query: Any, setup: Setup | None) -> Iterator[tuple[str, Any]]:
        yield "", query.zero(self._network)


@dataclass
class _ReadOnlyStore:
    """A store that reads checkpoints and writes none, so that a dry run leaves no trace."""

    store: RunStore

    def record(self, run: Run) -> None:
        pass

    def recall(self, name: str) -> Run | None:
        return self.store.recall(name)

"""What a method has to work with: the workers, the settings, and the runs made so far."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from feduq.config.settings import ResolvedSettings
from feduq.errors import warn
from feduq.federation.averaging import Averaging
from feduq.federation.lr_schedule import rate_factor
from feduq.federation.protocol import LocalTraining, Setup, Workers
from feduq.federation.queries import Reply, Statistic
from feduq.federation.rounds import Run, RunSpec, Watcher, run_rounds
from feduq.federation.schedules import Participants, Schedule
from feduq.federation.traffic import Cost, Metered
from feduq.models.network import Network
from feduq.models.weight_layout import State


class RunStore(Protocol):
    """Where runs outlast the process."""

    def record(self, run: Run) -> None: ...

    def recall(self, name: str) -> Run | None: ...


@dataclass(frozen=True)
class Coordinator:
    workers: Workers
    setup: Setup
    network: Network
    settings: ResolvedSettings
    plan: LocalTraining
    row_counts: dict[str, int]  # training rows of each worker that has any, in name order
    start: State | None = None  # [M] weights to begin from, in place of fresh ones
    watch: Watcher | None = None
    store: RunStore | None = None
    simulated: bool = True
    runs: dict[str, Run] = field(default_factory=dict)  # for the methods that share them

    @property
    def participants(self) -> Participants:
        return Participants(tuple(self.row_counts), self.settings.participation, self.settings.seed)

    def starts(self, members: Iterable[int]) -> dict[int, State]:
        if self.start is not None:
            return {member: self.start[member % len(self.start)] for member in members}
        starts = {member: self.network.initial(self.settings.seed, member) for member in members}
        if len(starts) > 1 and starts[min(starts)].floats.equal(starts[max(starts)].floats):
            warn(
                "The factory gives the same weights every time, so an ensemble's members start alike and differ little."
            )
        return starts

    def train(
        self, name: str, schedule: Schedule, starts: dict[int, State], scale: float = 1.0, averaged: bool = True
    ) -> Run:
        """The configured training on a schedule. Where no workers are `averaged`, sync_threshold means nothing."""

        def rate(round_: int) -> float:
            return scale * rate_factor(round_, self.settings.rounds, self.settings.lr_schedule, self.settings.warmup)

        plan = replace(self.plan, sync_threshold=self.settings.sync_threshold) if averaged else self.plan
        return self.run(RunSpec(name, schedule, self.settings.rounds, plan, rate, self.watch), starts)

    def run(self, spec: RunSpec, starts: dict[int, State]) -> Run:
        """A course of one name is run once, and goes on from where the journal left it."""
        run = self.runs.setdefault(spec.name, self.recalled(spec.name) or Run(spec.name, dict(starts)))
        if run.finished:
            return run
        by_size = self.settings.weighting == "size"
        weights = {name: float(size) if by_size else 1.0 for name, size in self.row_counts.items()}
        scales = self.row_counts if self.setup.private else None  # an update is then mostly noise, divided by the rows
        averaging = Averaging(weights, self.network.layout.trainable, self.settings.aggregator, scales)
        for _ in run_rounds(self.workers, self.setup, spec, run, averaging, self.settings.seed):
            if self.store:
                self.store.record(run)
        return run

    def recalled(self, name: str) -> Run | None:
        """The run of that name, as far as it has come."""
        if name not in self.runs and self.store and (run := self.store.recall(name)):
            self.runs[name] = run
        return self.runs.get(name)

    def total(self, statistic: Statistic[Reply]) -> tuple[Reply, Cost]:
        """A statistic's sum over the workers, and what it cost."""
        workers = Metered(self.workers)
        return workers.total(statistic, self.setup), workers.cost

"""The coordinator: the workers, the settings and the runs so far, with which a method trains its members."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Protocol

from torch import Tensor

from feduq.config.settings import ResolvedSettings
from feduq.errors import FeduqError, warn
from feduq.federation.aggregators import Aggregator, Mean
from feduq.federation.protocol import LocalTraining, Setup, Workers
from feduq.federation.queries import Reply, Statistic
from feduq.federation.round_average import Averaging
from feduq.federation.rounds import RoundHook, Run, RunSpec, Watcher, run_rounds
from feduq.federation.schedules import Participants, Schedule, rate_factor
from feduq.federation.server_optimizers import SERVER_OPTIMIZERS, extrapolation
from feduq.federation.traffic import Cost, Metered
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State


class RunStore(Protocol):
    """A store in which runs outlast the process."""

    def record(self, run: Run) -> None: ...

    def recall(self, name: str) -> Run | None:
        """Return the run as it was last recorded, or None. Its members come without their frozen weights."""


@dataclass(frozen=True)
class Coordinator:
    """Holds what a method needs to train its members: the workers, the network, the settings and the runs so far."""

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
    aggregator: Callable[[], Aggregator] = Mean
    on_round: RoundHook | None = None
    title: str | None = None  # the name of the user's method, if this coordinator trains only that one
    runs: dict[str, Run] = field(default_factory=dict)  # for the methods that share them
    member_rows: dict[int, dict[str, int]] | None = None  # `row_counts` for each member, where those differ
    # Gives the held-out loss of each member of a posterior. With it, a run ends with its best round.
    judge: Callable[[Workers, Posterior], Tensor | None] | None = None
    start_crosses: bool = False  # each member of `start` has left out another fold

    @property
    def participants(self) -> Participants:
        """The workers and the settings that a schedule is made from."""
        return Participants(
            tuple(self.row_counts),
            self.settings.members,
            self.settings.rounds,
            self.settings.participation,
            self.settings.seed,
        )

    def averaging(self, server_step: bool = True) -> Averaging:
        """Return how updates are combined. Without `server_step`, the combined delta is added as it is."""
        settings, trainable = self.settings, self.network.layout.trainable
        weights = {name: float(rows) if settings.weighting == "size" else 1.0 for name, rows in self.row_counts.items()}
        plain = Averaging(weights, trainable, self.aggregator)
        plain = replace(plain, by_member=self.member_rows) if settings.weighting == "size" else plain
        if not server_step:
            return plain
        server, shapes = SERVER_OPTIMIZERS[settings.server_optimizer], [own.shape for own in self.network.layout.learnt]
        return replace(plain, server_optimizer=server, server_lr=settings.server_lr, shapes=shapes)

    @property
    def extrapolation(self) -> float:
        """The factor by which the server optimiser lengthens the workers' steps. A run without it makes up for that."""
        return extrapolation(self.settings.server_optimizer, self.settings.server_lr)

    @property
    def usable_starts(self) -> int:
        """The number of members that `start` brings. Of folds, only the first has left a single split out."""
        if self.start is None:
            return 0
        return 1 if self.start_crosses and not self.plan.cross_folds else len(self.start)

    def starts(self, members: Iterable[int]) -> dict[int, State]:
        """Return the first state of each of those members: from `start` if there is one, and otherwise fresh."""
        if self.start is not None:
            return {member: self.start[member % self.usable_starts] for member in members}
        starts = self.network.initial(self.settings.seed, members)
        if len(starts) > 1 and starts[min(starts)].floats.equal(starts[max(starts)].floats):
            warn(
                "The factory gives the same weights every time, so an ensemble's members start alike and differ little."
            )
        return starts

    def train(
        self, name: str, schedule: Schedule, starts: dict[int, State], scale: float = 1.0, averaged: bool = True
    ) -> Run:
        """Run the configured rounds on a schedule, with `scale` on the rate.

        Where each member is one worker's own, nothing is `averaged`, and the settings for averaging do not apply.
        """
        settings, scale = self.settings, scale if averaged else scale * self.extrapolation

        def rate(round_: int) -> float:
            return scale * rate_factor(round_, settings.rounds, settings.lr_schedule, settings.warmup)

        plan = replace(self.plan, sync_threshold=settings.sync_threshold if averaged else None)
        averaging = self.averaging() if averaged else replace(self.averaging(server_step=False), aggregator=Mean)
        spec = RunSpec(name, schedule, settings.rounds, plan, averaging, rate, self.watch, on_round=self.on_round)
        # Weights that stay at the workers cannot be judged.
        if (judge := self.judge) and plan.sync_threshold is None and (averaged or len(starts) == 1):
            spec = replace(
                spec, judge=lambda workers, own: judge(workers, Posterior(own, cross=bool(plan.cross_folds)))
            )
            # On rows that it may have trained on, the start would always seem best.
            spec = replace(spec, judges_start=self.start is not None and not self.setup.holdout.doubt)
        return self.run(spec, starts)

    def run(self, spec: RunSpec, starts: dict[int, State]) -> Run:
        """Carry out a run, or go on from its checkpoint. Methods that ask for the same name share one run."""
        run = self.runs.setdefault(spec.name, self.recalled(spec.name) or Run(spec.name, dict(starts)))
        if run.error:
            raise run.error
        run.members = {m: self.network.layout.completed(state, starts[m]) for m, state in run.members.items()}
        if run.finished:
            return run
        spec = replace(spec, title=self.title)
        try:
            for _ in run_rounds(self.workers, self.setup, spec, run, self.settings.seed, self.row_counts):
                if self.store:
                    self.store.record(run)
        except FeduqError as error:
            run.error = error
            raise
        return run

    def recalled(self, name: str) -> Run | None:
        """Return the run of that name as far as it has come, from memory or the checkpoint, or None."""
        if name not in self.runs and self.store and (run := self.store.recall(name)):
            self.runs[name] = run
        return self.runs.get(name)

    def total(self, statistic: Statistic[Reply]) -> tuple[Reply, Cost]:
        """Return a statistic's sum over the workers, and what it cost."""
        workers = Metered(self.workers)
        return workers.total(statistic, self.setup), workers.cost

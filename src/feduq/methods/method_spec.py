"""The parts of a method: a schedule that trains the members, and a posterior that turns them into predictions."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import LocalTraining
from feduq.federation.queries import Reply, Statistic
from feduq.federation.rounds import Run, RunSpec, Watcher
from feduq.federation.schedules import Participants, Schedule, independent
from feduq.federation.traffic import Cost
from feduq.models.calling_conventions import Link
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.seeds import stream

Obstacle = Callable[[Coordinator], str | None]  # why a method cannot run in a job, known before training


@dataclass
class Fitted:
    """A method's trained members, from which its posterior is made. Further rounds and statistics add to its cost."""

    coordinator: Coordinator
    members: State  # [M]
    cost: Cost  # what the method would cost alone, whatever it shares with others
    runs: list[Run]  # those that trained the members
    further_runs: list[Run] = field(default_factory=list)

    @staticmethod
    def of(coordinator: Coordinator, *runs: Run) -> "Fitted":
        """Join the members of finished runs, in order, and add up the runs' costs."""
        members = State.stack([state for run in runs for _, state in sorted(run.members.items())])
        return Fitted(coordinator, members, sum((run.cost for run in runs), Cost()), list(runs))

    @property
    def losses(self) -> list[float]:
        """The training loss in each round, as the mean over the members."""
        members = [len(run.members) for run in self.runs]
        return [fmean(losses, members) for losses in zip(*(run.losses for run in self.runs), strict=False)]

    def train_further(
        self, name: str, rounds: int, plan: LocalTraining, watch: Watcher | None = None, lr: float | None = None
    ) -> Run:
        """Train the first member for more rounds of all workers, at the constant rate `lr` or else `swag_lr`."""
        coordinator = self.coordinator
        schedule, factor = independent(coordinator.participants, [0]), (lr or coordinator.settings.swag_lr) / plan.lr
        factor /= 1 if plan.moments else coordinator.extrapolation
        averaging = coordinator.averaging(server_step=not plan.moments)  # SWAG's mean is that of the workers' means
        spec = RunSpec(
            name, schedule, rounds, plan, averaging, lambda _: factor, watch, "the posterior's lr" if lr else "swag_lr"
        )
        self.further_runs.append(run := coordinator.run(spec, {0: self.members[0]}))
        self.cost += run.cost
        return run

    def total(self, statistic: Statistic[Reply]) -> Reply:
        """Return a statistic's sum over the workers, and add its cost to the method's."""
        sums, cost = self.coordinator.total(statistic)
        self.cost += cost
        return sums

    def normal(self, purpose: str, width: int) -> Tensor:
        """Return standard normal numbers, [samples, width], which depend only on the seed and the purpose."""
        settings = self.coordinator.settings
        noise = stream(settings.seed, purpose).standard_normal((settings.samples, width), "f")
        return torch.from_numpy(noise).to(self.coordinator.network.device)


@dataclass(frozen=True)
class MethodSpec:
    """The parts of one method. With none of them, it is `global`."""

    name: str
    schedule: Callable[[Participants], Schedule] | None = None  # for `members` members
    posterior: Callable[[Fitted], Posterior] = lambda fitted: Posterior(fitted.members)
    obstacles: tuple[Obstacle, ...] = ()
    train: Callable[[Coordinator], Fitted] | None = None  # for a method that needs more than a schedule
    link: Link | None = None
    definition: dict[str, Any] = field(default_factory=dict)  # of a user's method: its base, and what it changes
    by_default: Callable[[Coordinator], bool] = lambda coordinator: True  # whether a comparison includes it unasked
    cross: bool = False  # each member leaves out one fold

    def fit(self, coordinator: Coordinator) -> tuple[Posterior, Fitted]:
        """Train the members, and return the posterior together with them and their cost."""
        if self.schedule:
            starts = coordinator.starts(range(coordinator.settings.members))
            fitted = Fitted.of(
                coordinator, coordinator.train(self.name, self.schedule(coordinator.participants), starts)
            )
        else:
            fitted = self.train(coordinator) if self.train else Fitted.of(coordinator, train_independently(coordinator))
        return self.posterior(fitted), fitted

    @property
    def identity(self) -> str:
        """The name by which a checkpoint knows the method, so that one with other settings is not taken for it."""
        return f"{self.name} {json.dumps(self.definition, sort_keys=True)}" if self.definition else self.name

    def obstacle(self, coordinator: Coordinator) -> str | None:
        """Return the first reason why the method cannot run in this job, or None."""
        return next(filter(None, (obstacle(coordinator) for obstacle in self.obstacles)), None)


def train_independently(coordinator: Coordinator, name: str = "global", members: Sequence[int] = (0,)) -> Run:
    """Train each of the members by federated averaging (McMahan et al.) over all workers."""
    return coordinator.train(name, independent(coordinator.participants, members), coordinator.starts(members))

"""What a method is made of: a schedule that trains the members, and a posterior that turns them into predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import LocalTraining
from feduq.federation.queries import Reply, Statistic
from feduq.federation.rounds import Run, RunSpec, Watcher
from feduq.federation.schedules import Participants, Schedule, independent
from feduq.federation.traffic import Cost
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
    runs: list[Run]

    @staticmethod
    def of(coordinator: Coordinator, *runs: Run) -> "Fitted":
        members = State.stack([state for run in runs for _, state in sorted(run.members.items())])
        return Fitted(coordinator, members, sum((run.cost for run in runs), Cost()), list(runs))

    def train_further(self, name: str, rounds: int, plan: LocalTraining, watch: Watcher | None = None) -> Run:
        """More rounds of all workers on the first member, at the constant rate `swag_lr`."""
        coordinator = self.coordinator
        schedule, factor = independent(coordinator.participants, [0]), coordinator.settings.swag_lr / plan.lr
        averaging = coordinator.averaging(server_step=not plan.moments)  # SWAG's mean is that of the workers' means
        spec = RunSpec(name, schedule, rounds, plan, averaging, lambda _: factor, watch, "swag_lr")
        self.runs.append(run := coordinator.run(spec, {0: self.members[0]}))
        self.cost += run.cost
        return run

    def total(self, statistic: Statistic[Reply]) -> Reply:
        sums, cost = self.coordinator.total(statistic)
        self.cost += cost
        return sums

    def normal(self, purpose: str, width: int) -> Tensor:
        """Standard normal numbers, [samples, width], which depend only on the seed and the purpose."""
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

    def fit(self, coordinator: Coordinator) -> tuple[Posterior, Fitted]:
        if self.schedule:
            starts = coordinator.starts(range(coordinator.settings.members))
            fitted = Fitted.of(
                coordinator, coordinator.train(self.name, self.schedule(coordinator.participants), starts)
            )
        else:
            fitted = self.train(coordinator) if self.train else Fitted.of(coordinator, train_independently(coordinator))
        return self.posterior(fitted), fitted

    def obstacle(self, coordinator: Coordinator) -> str | None:
        return next(filter(None, (obstacle(coordinator) for obstacle in self.obstacles)), None)


def train_independently(coordinator: Coordinator, name: str = "global", members: Sequence[int] = (0,)) -> Run:
    """Federated averaging (McMahan et al.) of each member by all workers."""
    return coordinator.train(name, independent(coordinator.participants, members), coordinator.starts(members))

"""Federated averaging (McMahan et al.): `global` is one such run, and `global-ensemble` several."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from feduq.federation.coordinator import Coordinator
from feduq.federation.outlier_updates import UpdateNorms
from feduq.federation.rounds import Run
from feduq.federation.schedules import independent
from feduq.federation.traffic import Cost
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Fitted:
    posterior: Posterior
    cost: Cost  # what the method would cost alone, whatever it shares with others
    norms: UpdateNorms = field(default_factory=dict)  # of the workers' updates, in its first run

    @staticmethod
    def of(*runs: Run) -> "Fitted":
        """The runs' members as an ensemble."""
        members = [state for run in runs for _, state in sorted(run.members.items())]
        return Fitted(Posterior(State.stack(members)), sum((run.cost for run in runs), Cost()), runs[0].norms)


def fit_global(coordinator: Coordinator) -> Fitted:
    return Fitted.of(_train(coordinator, "global", [0]))


def fit_global_ensemble(coordinator: Coordinator) -> Fitted:
    # A member's random streams depend on its number alone, so the first may come from `global`.
    begun = coordinator.recalled("global-ensemble")
    shared = 0 not in begun.members if begun else coordinator.recalled("global") is not None
    done = [_train(coordinator, "global", [0])] if shared else []
    rest = range(len(done), coordinator.settings.members)
    return Fitted.of(*done, *([_train(coordinator, "global-ensemble", rest)] if rest else []))


def _train(coordinator: Coordinator, name: str, members: Sequence[int]) -> Run:
    return coordinator.train(name, independent(coordinator.participants, members), coordinator.starts(members))

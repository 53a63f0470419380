"""Ensembles in which a worker trains one member a round: Linsner's three, and Shi et al.'s Fed-ensemble."""

from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import Run
from feduq.federation.schedules import alone, fixed_groups, random_groups, rotating
from feduq.methods.fedavg import Fitted


def fit_local_ensemble(coordinator: Coordinator) -> Fitted:
    return Fitted.of(train_alone(coordinator))


def train_alone(coordinator: Coordinator) -> Run:
    """Member m is the m-th worker's own model."""
    schedule = alone(coordinator.participants, coordinator.settings.rounds)
    starts = coordinator.starts(range(len(coordinator.row_counts)))
    return coordinator.train("local-ensemble", schedule, starts, averaged=False)


def fit_coordinators_fixed(coordinator: Coordinator) -> Fitted:
    schedule = fixed_groups(coordinator.participants, coordinator.settings.members)
    starts = coordinator.starts(range(coordinator.settings.members))
    return Fitted.of(coordinator.train("coordinators-fixed", schedule, starts))


def fit_coordinators_random(coordinator: Coordinator) -> Fitted:
    # Members are averaged with one another here, which only makes sense from one common start.
    members = range(coordinator.settings.members)
    starts = (
        dict.fromkeys(members, coordinator.starts([0])[0])
        if coordinator.settings.rounds
        else coordinator.starts(members)
    )
    schedule = random_groups(coordinator.participants, coordinator.settings.members)
    return Fitted.of(coordinator.train("coordinators-random", schedule, starts))


def fit_rotating_ensemble(coordinator: Coordinator) -> Fitted:
    schedule = rotating(coordinator.participants, coordinator.settings.members)
    starts = coordinator.starts(range(coordinator.settings.members))
    return Fitted.of(coordinator.train("rotating-ensemble", schedule, starts))


def ensemble_obstacle(coordinator: Coordinator, members: int | None = None) -> str | None:
    members = members or coordinator.settings.members
    given = 0 if coordinator.start is None else len(coordinator.start)
    if coordinator.settings.rounds == 0 and given < members:
        return f"with rounds=0 its {members} members would be copies of the {given} that it starts from"
    return None


def local_obstacle(coordinator: Coordinator) -> str | None:
    workers = len(coordinator.row_counts)
    return "it needs at least two workers" if workers < 2 else ensemble_obstacle(coordinator, workers)


def coordinators_obstacle(coordinator: Coordinator) -> str | None:
    members, workers = coordinator.settings.members, len(coordinator.row_counts)
    if members > workers:
        return f"its {members} coordinators need a worker each, and there are {workers}; lower members"
    return ensemble_obstacle(coordinator)


def moving_obstacle(coordinator: Coordinator) -> str | None:
    if coordinator.settings.sync_threshold is not None:
        return "its workers change members every round, which sync_threshold would skip"
    return None

"""The ensembles: Linsner's four, and Shi et al.'s Fed-ensemble, which feduq calls `rotating-ensemble`."""

from feduq.federation.coordinator import Coordinator
from feduq.federation.schedules import alone, random_groups
from feduq.methods.method_spec import Fitted, train_independently


def train_global_ensemble(coordinator: Coordinator) -> Fitted:
    """Independent runs of `global`. A member's random streams follow from its number, so the first may be shared."""
    begun = coordinator.recalled("global-ensemble")
    first = None if coordinator.on_round else coordinator.recalled("global")  # on_round must see all members together
    shared = 0 not in begun.members if begun else first is not None and not first.error
    runs = [train_independently(coordinator)] if shared else []
    if rest := range(len(runs), coordinator.settings.members):
        runs.append(train_independently(coordinator, "global-ensemble", rest))
    return Fitted.of(coordinator, *runs)


def train_alone(coordinator: Coordinator) -> Fitted:
    """Member m is the m-th worker's own model."""
    starts = coordinator.starts(range(len(coordinator.row_counts)))
    return Fitted.of(
        coordinator, coordinator.train("local-ensemble", alone(coordinator.participants), starts, averaged=False)
    )


def train_random_groups(coordinator: Coordinator) -> Fitted:
    """Members are averaged with one another here, which only makes sense from one common start."""
    members, schedule = range(coordinator.settings.members), random_groups(coordinator.participants)
    starts = (
        dict.fromkeys(members, coordinator.starts([0])[0])
        if coordinator.settings.rounds
        else coordinator.starts(members)
    )
    return Fitted.of(coordinator, coordinator.train("coordinators-random", schedule, starts))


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

"""The ensembles: Linsner's four, and Shi et al.'s Fed-ensemble, which feduq calls `rotating-ensemble`."""

from feduq.federation.coordinator import Coordinator
from feduq.federation.schedules import alone, random_groups
from feduq.methods.method_spec import Fitted, train_independently


def train_global_ensemble(coordinator: Coordinator) -> Fitted:
    """Train each member as an independent run of `global`.

    A member's random streams follow from its number, so the first member may be shared with `global`.
    """
    begun = coordinator.recalled("global-ensemble")
    first = None if coordinator.on_round else coordinator.recalled("global")  # on_round must see all members together
    shared = 0 not in begun.members if begun else first is not None and not first.error
    runs = [train_independently(coordinator)] if shared else []
    if rest := range(len(runs), coordinator.settings.members):
        runs.append(train_independently(coordinator, "global-ensemble", rest))
    return Fitted.of(coordinator, *runs)


def train_alone(coordinator: Coordinator) -> Fitted:
    """Train one member for each worker on its rows alone. Member m is the m-th worker's own model."""
    starts = coordinator.starts(range(len(coordinator.row_counts)))
    return Fitted.of(
        coordinator, coordinator.train("local-ensemble", alone(coordinator.participants), starts, averaged=False)
    )


def train_random_groups(coordinator: Coordinator) -> Fitted:
    """Train the members in groups of workers that are drawn afresh in each round.

    Members are averaged with one another here, which only makes sense from one common start.
    """
    members, schedule = range(coordinator.settings.members), random_groups(coordinator.participants)
    starts = (
        dict.fromkeys(members, coordinator.starts([0])[0])
        if coordinator.settings.rounds
        else coordinator.starts(members)
    )
    return Fitted.of(coordinator, coordinator.train("coordinators-random", schedule, starts))


def ensemble_obstacle(coordinator: Coordinator, members: int | None = None) -> str | None:
    """Return why an ensemble cannot run, or None. With rounds=0, the start must bring enough members."""
    members = members or coordinator.settings.members
    given = coordinator.usable_starts
    if coordinator.settings.rounds == 0 and given < members:
        return f"with rounds=0 its {members} members would be copies of the {given} that it starts from"
    return None


def local_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the workers cannot each train a member alone, or None."""
    workers = len(coordinator.row_counts)
    return "it needs at least two workers" if workers < 2 else ensemble_obstacle(coordinator, workers)


def coordinators_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the members cannot each have a group of workers, or None."""
    members, workers = coordinator.settings.members, len(coordinator.row_counts)
    if members > workers:
        return f"its {members} coordinators need a worker each, and there are {workers}; lower members"
    return ensemble_obstacle(coordinator)


def moving_obstacle(coordinator: Coordinator) -> str | None:
    """Return why workers cannot change members from round to round, or None."""
    if coordinator.settings.sync_threshold is not None:
        return "its workers change members every round, which sync_threshold would skip"
    return None

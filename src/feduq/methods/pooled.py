"""The baseline without federation: one model on everyone's rows, for as many epochs as `global` makes."""

from dataclasses import replace
from statistics import fmean

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import EVERYONE, LocalTraining
from feduq.federation.schedules import independent, momentum_gain
from feduq.federation.traffic import Cost
from feduq.methods.method_spec import Fitted


def train_pooled(coordinator: Coordinator) -> Fitted:
    """Train one member on all workers' rows together. No traffic is counted, since nothing would travel."""
    # A private step takes a share of the rows, and so stays as it is.
    plan, scale = (coordinator.plan, 1.0) if coordinator.plan.noise else _as_many_epochs(coordinator)
    single = replace(
        coordinator, plan=replace(plan, proximal=0.0), row_counts={EVERYONE: sum(coordinator.row_counts.values())}
    )
    run = single.train("pooled", independent(single.participants, [0]), single.starts([0]), scale, averaged=False)
    return replace(Fitted.of(coordinator, run), cost=Cost(seconds=run.cost.seconds))


def _as_many_epochs(coordinator: Coordinator) -> tuple[LocalTraining, float]:
    """Return the plan of a round for one worker with all rows, and the factor on its rate.

    The round passes over the rows as often as one of `global` does.
    """
    plan, row_counts, participants = coordinator.plan, list(coordinator.row_counts.values()), coordinator.participants

    def epoch(rows: int) -> int:
        return -(-rows // plan.batch_size)

    local = [plan.epochs * epoch(size) if plan.epochs else plan.steps or 0 for size in row_counts]
    share = len(participants.present(participants.workers)) / len(row_counts)
    passes = share * fmean([steps / epoch(size) for steps, size in zip(local, row_counts, strict=True)], row_counts)
    steps = max(1, round(passes * epoch(sum(row_counts))))
    if not plan.epochs and plan.steps == 1:
        # Such a round is one step on all the workers' batches together, and the rate was chosen for that.
        plan, steps = replace(plan, batch_size=round(share * sum(min(plan.batch_size, size) for size in row_counts))), 1
    elif not plan.epochs or share < 1:
        plan = replace(plan, epochs=None, steps=steps)
    # Its rounds have more steps, in which momentum builds up further. A lower rate keeps the steps as long.
    if plan.optimizer == "sgd" and not plan.keep_momentum:
        return plan, momentum_gain(plan.momentum, fmean(local, row_counts)) / momentum_gain(plan.momentum, steps)
    return plan, 1.0


def pooled_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the rows cannot be pooled, or None in a simulation."""
    return None if coordinator.simulated else "it needs all rows in one place, and these stay at their sites"

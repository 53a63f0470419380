"""The baseline without federation: one model on everyone's rows, for as many epochs as `global` makes."""

from dataclasses import replace
from statistics import fmean

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import EVERYONE
from feduq.federation.rates import momentum_gain
from feduq.federation.schedules import independent
from feduq.federation.traffic import Cost
from feduq.methods.averaged import Fitted


def fit_pooled(coordinator: Coordinator) -> Fitted:
    plan, sizes, roster = coordinator.plan, list(coordinator.sizes.values()), coordinator.roster

    def epoch(rows: int) -> int:
        return -(-rows // plan.batch_size)

    local = [plan.epochs * epoch(size) if plan.epochs else plan.steps or 0 for size in sizes]
    share = len(roster.present(roster.workers)) / len(sizes)
    passes = share * fmean([steps / epoch(size) for steps, size in zip(local, sizes, strict=True)], sizes)
    steps = max(1, round(passes * epoch(sum(sizes))))
    if not plan.epochs and plan.steps == 1:
        # Such a round is one step on all the workers' batches together, and the rate was chosen for that.
        plan, steps = replace(plan, batch_size=round(share * sum(min(plan.batch_size, size) for size in sizes))), 1
    elif not plan.epochs or share < 1:
        plan = replace(plan, epochs=None, steps=steps)
    single = replace(coordinator, plan=replace(plan, proximal=0.0), sizes={EVERYONE: sum(sizes)})
    # Its rounds have more steps, in which momentum builds up further. A lower rate keeps the steps as long.
    scale = 1.0
    if plan.optimizer == "sgd" and not plan.keep_momentum:
        scale = momentum_gain(plan.momentum, fmean(local, sizes)) / momentum_gain(plan.momentum, steps)
    fitted = Fitted.of(
        single.train("pooled", independent(single.roster, [0]), single.starts([0]), scale, averaged=False)
    )
    return Fitted(fitted.posterior, Cost(seconds=fitted.cost.seconds))


def pooled_obstacle(coordinator: Coordinator) -> str | None:
    return None if coordinator.simulated else "it needs all rows in one place, and these stay at their sites"

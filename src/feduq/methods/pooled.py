"""The baseline without federation: one model on everyone's rows, for as many epochs as `global` makes."""

from dataclasses import replace

from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import EVERYONE
from feduq.federation.schedules import independent
from feduq.federation.traffic import Cost
from feduq.methods.averaged import Fitted


def fit_pooled(coordinator: Coordinator) -> Fitted:
    plan, sizes, roster = coordinator.plan, list(coordinator.sizes.values()), coordinator.roster
    epochs = [plan.epochs or (plan.steps or 0) / -(-size // plan.batch_size) for size in sizes]
    share = len(roster.present(roster.workers)) / len(sizes)
    rows = share * sum(size * passes for size, passes in zip(sizes, epochs, strict=True))  # in a round
    if not plan.epochs or share < 1:
        plan = replace(plan, epochs=None, steps=max(1, round(rows / sum(sizes) * -(-sum(sizes) // plan.batch_size))))
    single = replace(coordinator, plan=replace(plan, proximal=0.0), sizes={EVERYONE: sum(sizes)})
    fitted = Fitted.of(single.train("pooled", independent(single.roster, [0]), single.starts([0])))
    return Fitted(fitted.posterior, Cost(seconds=fitted.cost.seconds))

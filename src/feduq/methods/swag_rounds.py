"""SWAG (Maddox et al.) at the coordinator, from the averaged model of `swag_rounds` more rounds.

With the mean μ and variance σ² of those models, and D the last K deviations from the running mean, a draw is
μ + σ z₁ / √2 + D z₂ / √(2 (K − 1)). A round sends no more than one of `global`.
"""

from collections import deque

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import Course, Run
from feduq.federation.schedules import independent
from feduq.federation.sums import Welford
from feduq.methods.averaged import Fitted, fit_global
from feduq.methods.draws import drawn, normal
from feduq.models.layout import State

_RANK = 20


def fit_swag_rounds(coordinator: Coordinator) -> Fitted:
    trained, settings = fit_global(coordinator), coordinator.settings
    assert settings.swag_lr is not None and settings.swag_rounds is not None  # noqa: PT018
    start, layout = trained.posterior.members[0], coordinator.network.layout
    moments = Welford(start.floats[None, : layout.moving])
    deviations: deque[Tensor] = deque(maxlen=_RANK)

    def collect(run: Run, remaining: int) -> None:
        weights = run.members[0].floats[None, : layout.moving]
        moments.add(weights)
        deviations.append((weights - moments.mean)[0, : layout.trainable])

    factor = settings.swag_lr / coordinator.plan.lr
    schedule = independent(coordinator.roster, [0])
    course = Course("swag-rounds", schedule, settings.swag_rounds, coordinator.plan, lambda _: factor)
    run = coordinator.run(course, {0: start}, collect)
    mean = State(torch.cat([moments.mean[0], start.floats[layout.moving :]]), run.members[0].integers)
    std, rank = moments.variance[0, : layout.trainable].sqrt(), len(deviations)
    diagonal = normal(coordinator, "diagonal", layout.trainable).mul_(std / 2**0.5)
    low_rank = normal(coordinator, "low rank", rank) @ torch.stack(list(deviations)) / (2 * (rank - 1)) ** 0.5
    return drawn(coordinator, mean, diagonal.add_(low_rank), trained.cost + run.cost)

"""SWAG (Maddox et al.) at the coordinator, from the averaged model of `swag_rounds` more rounds.

With the mean μ and variance σ² of those models, and D the last K deviations from the running mean, a draw is
μ + σ z₁ / √2 + D z₂ / √(2 (K − 1)). A round sends no more than one of `global`.
"""

import torch

from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import Run, RunSpec
from feduq.federation.schedules import independent
from feduq.methods.fedavg import Fitted, fit_global
from feduq.methods.posterior_draws import drawn, normal
from feduq.models.weight_layout import State

_RANK = 20


def fit_swag_rounds(coordinator: Coordinator) -> Fitted:
    trained, settings = fit_global(coordinator), coordinator.settings
    start, layout = trained.posterior.members[0], coordinator.network.layout

    def collect(run: Run, remaining: int) -> None:
        """Welford's update, in the run's notes so that a checkpoint holds it."""
        weights, notes, count = run.members[0].floats[: layout.moving], run.notes, len(run.losses)
        before = notes.get("mean", weights)
        notes["mean"] = before + (weights - before) / count
        notes["squares"] = notes.get("squares", 0) + (weights - before) * (weights - notes["mean"])
        notes[f"deviation {(count - 1) % _RANK}"] = (weights - notes["mean"])[: layout.trainable]

    factor = settings.swag_lr / coordinator.plan.lr
    schedule = independent(coordinator.participants, [0])
    spec = RunSpec("swag-rounds", schedule, settings.swag_rounds, coordinator.plan, lambda _: factor, collect)
    run, rank = coordinator.run(spec, {0: start}), min(_RANK, settings.swag_rounds)
    mean = State(torch.cat([run.notes["mean"], start.floats[layout.moving :]]), run.members[0].integers)
    std = (run.notes["squares"][: layout.trainable] / settings.swag_rounds).clamp(min=0).sqrt()
    deviations = [run.notes[f"deviation {place}"] for place in range(rank)]
    diagonal = normal(coordinator, "diagonal", layout.trainable).mul_(std / 2**0.5)
    low_rank = normal(coordinator, "low rank", rank) @ torch.stack(deviations) / (2 * (rank - 1)) ** 0.5
    return drawn(coordinator, trained, run, mean, diagonal.add_(low_rank))

"""SWAG (Maddox et al.): a Gaussian over the weights, from the workers' steps or from further rounds.

In `swag` (Linsner), each worker takes `swag_steps` at a constant rate and uploads the mean μᵢ and variance σᵢ² of its
weights over them. With averaging weights aᵢ, predictions are drawn from N(Σ aᵢ μᵢ, Σ aᵢ² σᵢ²).

In `swag-rounds`, μ and σ² are those of the averaged models of `swag_rounds` more rounds. With D the last K deviations
from the running mean, a draw is μ + σ z₁ / √2 + D z₂ / √(2 (K − 1)). A round sends no more than one of `global`.
"""

from dataclasses import replace

import torch

from feduq.federation.rounds import Run
from feduq.methods.method_spec import Fitted
from feduq.methods.posterior_draws import draws_around, normal_rows
from feduq.models.posterior import Posterior


def swag_posterior(fitted: Fitted) -> Posterior:
    """Collect the workers' moments in one more round, and draw from the Gaussian that they give."""
    steps = fitted.coordinator.settings.swag_steps
    plan = replace(fitted.coordinator.plan, epochs=None, steps=steps, moments=True, keep_momentum=False)
    run = fitted.train_further("swag", 1, plan)
    mean, std = run.members[0], run.notes["variance"].sqrt()
    offsets = (noise.mul_(std) for noise in normal_rows(fitted, "swag", len(std)))
    return Posterior(mean[None], draws_around(fitted, mean, offsets))


_RANK = 20


def swag_rounds_posterior(fitted: Fitted) -> Posterior:
    """Train the first member for more rounds, and draw from the Gaussian of its weights over them."""
    rounds, trainable = fitted.coordinator.settings.swag_rounds, fitted.coordinator.network.layout.trainable

    def collect(run: Run, remaining: int) -> None:
        """Update the moments by Welford's method, in the run's notes so that a checkpoint holds them."""
        weights, notes, count = run.members[0].floats, run.notes, len(run.losses)
        before = notes.get("mean", weights)
        notes["mean"] = before + (weights - before) / count
        notes["squares"] = notes.get("squares", 0) + (weights - before) * (weights - notes["mean"])
        notes[f"deviation {(count - 1) % _RANK}"] = (weights - notes["mean"])[:trainable]

    run, rank = fitted.train_further("swag-rounds", rounds, fitted.coordinator.plan, collect), min(_RANK, rounds)
    mean, std = (
        replace(run.members[0], floats=run.notes["mean"]),
        (run.notes["squares"][:trainable] / rounds).clamp(min=0).sqrt(),
    )
    deviations = torch.stack([run.notes[f"deviation {place}"] for place in range(rank)])
    low_rank = (fitted.normal("low rank", rank) @ deviations).div_((2 * (rank - 1)) ** 0.5)
    diagonal = (noise.mul_(std / 2**0.5) for noise in normal_rows(fitted, "diagonal", trainable))
    return Posterior(mean[None], draws_around(fitted, mean, map(torch.add, diagonal, low_rank)))

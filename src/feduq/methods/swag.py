"""Federated diagonal SWAG (Linsner, after Maddox et al.).

After `global`, each worker takes `swag_steps` at a constant rate and uploads the mean μᵢ and variance σᵢ²
of its weights over them. With averaging weights aᵢ, predictions are drawn from N(Σ aᵢ μᵢ, Σ aᵢ² σᵢ²).
"""

from dataclasses import replace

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

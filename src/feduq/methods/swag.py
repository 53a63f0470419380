"""Federated diagonal SWAG (Linsner, after Maddox et al.).

After `global`, each worker takes `swag_steps` at a constant rate and uploads the mean μᵢ and variance σᵢ²
of its weights over them. With averaging weights aᵢ, predictions are drawn from N(Σ aᵢ μᵢ, Σ aᵢ² σᵢ²).
"""

from dataclasses import replace

from feduq.federation.coordinator import Coordinator
from feduq.federation.rounds import RunSpec
from feduq.federation.schedules import independent
from feduq.methods.fedavg import Fitted, fit_global
from feduq.methods.posterior_draws import drawn, normal


def fit_swag(coordinator: Coordinator) -> Fitted:
    trained, settings = fit_global(coordinator), coordinator.settings
    factor = settings.swag_lr / coordinator.plan.lr
    plan = replace(coordinator.plan, epochs=None, steps=settings.swag_steps, moments=True, keep_momentum=False)
    spec = RunSpec("swag", independent(coordinator.participants, [0]), 1, plan, lambda _: factor)
    run = coordinator.run(spec, {0: trained.posterior.members[0]})
    variance = run.notes["variance"]
    offsets = normal(coordinator, "swag", len(variance)).mul_(variance.sqrt())
    return drawn(coordinator, trained, run, run.members[0], offsets)

"""MC-dropout (Gal and Ghahramani): the `global` model, sampled with dropout on."""

from dataclasses import replace

from feduq.federation.coordinator import Coordinator
from feduq.methods.fedavg import Fitted, fit_global
from feduq.models.fixed_dropout import FixedDropout


def fit_mc_dropout(coordinator: Coordinator) -> Fitted:
    trained, settings = fit_global(coordinator), coordinator.settings
    return replace(trained, posterior=replace(trained.posterior, dropout_samples=settings.samples, seed=settings.seed))


def dropout_obstacle(coordinator: Coordinator) -> str | None:
    if FixedDropout(coordinator.network).exists:
        return None
    return "the model has no dropout with a rate above 0, so all its samples would be the same"

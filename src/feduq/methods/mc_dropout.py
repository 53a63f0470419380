"""MC-dropout (Gal and Ghahramani): the `global` model, sampled with dropout on."""

from feduq.federation.coordinator import Coordinator
from feduq.methods.method_spec import Fitted
from feduq.models.fixed_dropout import FixedDropout
from feduq.models.posterior import Posterior


def dropout_posterior(fitted: Fitted) -> Posterior:
    """Return the first member as a posterior that predicts under `samples` dropout masks."""
    settings = fitted.coordinator.settings
    return Posterior(fitted.members[:1], dropout_samples=settings.samples, seed=settings.seed)


def dropout_obstacle(coordinator: Coordinator) -> str | None:
    """Return why dropout cannot give differing samples of this model, or None."""
    if FixedDropout(coordinator.network).exists:
        return None
    return "the model has no dropout with a rate above 0, so all its samples would be the same"

"""Calling the user's own posterior with the trained members, and turning its draws into networks."""

from collections.abc import Callable

import torch
from torch import Tensor

from feduq.config.settings import parse_settings
from feduq.errors import FeduqError, calling_user_code
from feduq.federation.rounds import Run
from feduq.methods.method_spec import Fitted
from feduq.methods.posterior_draws import as_networks
from feduq.models.posterior import Posterior
from feduq.seeds import seeded


class TrainedMembers:
    """A method's members after the last round, as its `posterior` gets them. Its constructor is internal.

    Below, M counts the members, and P the trainable weights of one.
    """

    def __init__(self, method: str, fitted: Fitted) -> None:
        self._method, self._fitted, self._layout = method, fitted, fitted.coordinator.network.layout

    @property
    def weights(self) -> Tensor:
        """A copy of the members' trainable weights, `[M, P]`, in the order of `module.parameters()`."""
        return self._fitted.members.floats[:, : self._layout.trainable].clone()

    @property
    def layers(self) -> dict[str, slice]:
        """Where each trainable tensor lies among the P weights, by its name in the module."""
        return {entry.name: entry.span for entry in self._layout.learnt}

    @property
    def samples(self) -> int:
        """The setting `samples`: how many draws the user has asked for."""
        return self._fitted.coordinator.settings.samples

    def train(self, rounds: int, lr: float | None = None) -> Tensor:
        """Train the first member for more rounds, and give its weights after each, `[rounds, P]`.

        The rate is constant: `lr`, or else the setting `swag_lr`. Each call starts from the first member again. The
        rounds count as traffic, and under `epsilon` they are charged to the budget.
        """
        checked, fitted = parse_settings({"rounds": rounds, "lr": lr}), self._fitted
        if not checked.rounds:
            raise FeduqError("train takes at least one round.")

        def collect(run: Run, remaining: int) -> None:
            run.notes[f"weights {len(run.losses)}"] = run.members[0].floats[: self._layout.trainable]

        name = f"{self._method} posterior {len(fitted.further_runs) + 1} after {fitted.runs[0].name}"
        notes = fitted.train_further(name, rounds, fitted.coordinator.plan, collect, checked.lr).notes
        return torch.stack([notes[f"weights {done}"] for done in range(1, rounds + 1)])


def user_posterior(method: str, function: Callable[[TrainedMembers], Tensor], fitted: Fitted) -> Posterior:
    """Return the posterior whose draws the user's function gives, as trainable weights [S, P]."""
    network = fitted.coordinator.network
    seed = fitted.coordinator.settings.seed
    if len(fitted.members) > 1 and fitted.members.frozen.ndim > 1:
        raise FeduqError(
            "The members have different frozen weights, and a posterior's draws can have only one set. "
            "Have the factory give the same frozen weights every time."
        )
    failure = "The posterior failed"
    if fitted.coordinator.setup.private:
        failure = "Under epsilon the posterior is first called on untrained members, to count its steps. It failed"
    with seeded(seed, "posterior", device=network.device), calling_user_code(failure):
        weights = torch.as_tensor(function(TrainedMembers(method, fitted))).detach().to(fitted.members.floats)
    if weights.ndim != 2 or not len(weights) or weights.shape[1] != network.layout.trainable:
        raise FeduqError(f"The posterior must give weights [S, {network.layout.trainable}], not {list(weights.shape)}.")
    if not weights.isfinite().all():
        raise FeduqError("The posterior gave weights that are NaN or infinite.")
    draws = as_networks(fitted, fitted.members[0], weights, len(weights))
    return Posterior(draws) if len(draws) == 1 else Posterior(fitted.members, draws)

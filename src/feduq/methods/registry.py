"""All methods, in the order in which they run: one that builds on another comes after it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from feduq.errors import FeduqError, nearest, warn
from feduq.federation.coordinator import Coordinator
from feduq.methods import ensembles
from feduq.methods.fedavg import Fitted, fit_global, fit_global_ensemble
from feduq.methods.laplace import fit_laplace, laplace_obstacle
from feduq.methods.mc_dropout import dropout_obstacle, fit_mc_dropout
from feduq.methods.pooled import fit_pooled, pooled_obstacle
from feduq.methods.swag import fit_swag
from feduq.methods.swag_rounds import fit_swag_rounds


@dataclass(frozen=True)
class Method:
    fit: Callable[[Coordinator], Fitted]
    obstacle: Callable[[Coordinator], str | None] = lambda _: None  # why it does not apply, known before training


METHODS = {
    "global": Method(fit_global),
    "local-ensemble": Method(ensembles.fit_local_ensemble, ensembles.local_obstacle),
    "global-ensemble": Method(fit_global_ensemble, ensembles.ensemble_obstacle),
    "coordinators-fixed": Method(ensembles.fit_coordinators_fixed, ensembles.coordinators_obstacle),
    "coordinators-random": Method(
        ensembles.fit_coordinators_random, lambda c: ensembles.moving_obstacle(c) or ensembles.coordinators_obstacle(c)
    ),
    "mc-dropout": Method(fit_mc_dropout, dropout_obstacle),
    "swag": Method(fit_swag),
    "swag-rounds": Method(fit_swag_rounds),
    "rotating-ensemble": Method(
        ensembles.fit_rotating_ensemble, lambda c: ensembles.moving_obstacle(c) or ensembles.ensemble_obstacle(c)
    ),
    "laplace": Method(fit_laplace, laplace_obstacle),
    "pooled": Method(fit_pooled, pooled_obstacle),
}


def check_names(names: Sequence[str]) -> None:
    for name in names:
        if name not in METHODS:
            raise FeduqError(f'There is no method "{name}". {nearest(name, METHODS)}')


def applicable(coordinator: Coordinator, asked: Sequence[str] | None) -> list[str]:
    """The methods to run. One that does not apply is refused if it was asked for, and skipped otherwise."""
    names = []
    for name, method in METHODS.items():
        if asked is not None and name not in asked:
            continue
        obstacle = method.obstacle(coordinator)
        if obstacle is None:
            names.append(name)
        elif asked is None or (name == "pooled" and len(set(asked)) > 1):  # a simulation's config serves real sites too
            warn(f"{name} is skipped: {obstacle}.")
        else:
            raise FeduqError(f"{name} cannot run: {obstacle}.")
    return names

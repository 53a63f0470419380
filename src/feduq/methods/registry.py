"""All built-in methods, in the order in which they run: one that builds on another comes after it."""

from collections.abc import Mapping, Sequence
from functools import partial

from feduq.errors import FeduqError, warn
from feduq.federation.coordinator import Coordinator
from feduq.federation.schedules import fixed_groups, rotating
from feduq.methods.cross_ensemble import cross_obstacle, cross_posterior, train_on_folds
from feduq.methods.ensembles import (
    coordinators_obstacle,
    ensemble_obstacle,
    local_obstacle,
    moving_obstacle,
    train_alone,
    train_global_ensemble,
    train_random_groups,
)
from feduq.methods.laplace import laplace_obstacle, laplace_posterior
from feduq.methods.message_sizes import draws_obstacle, members_obstacle, posterior_obstacle, round_obstacle
from feduq.methods.method_spec import MethodSpec
from feduq.methods.one_round import features_are_fixed, one_round_obstacle, solve_head
from feduq.methods.pooled import pooled_obstacle, train_pooled
from feduq.methods.posterior_draws import dropout_obstacle, dropout_posterior
from feduq.methods.swag import swag_posterior, swag_rounds_posterior


def _needs_parts(coordinator: Coordinator) -> str | None:
    """The obstacle of a method in which not every worker trains every member."""
    if coordinator.settings.secure:
        return "it needs more than sums over all workers, which secure forbids; pass --no-secure"
    return None


def _all_members_fit(coordinator: Coordinator) -> str | None:
    """The obstacle of a method in which every worker trains every member in a round."""
    return round_obstacle(coordinator, coordinator.settings.members)


def _own_members_fit(coordinator: Coordinator) -> str | None:
    """The obstacle of a method with a member for each worker."""
    return posterior_obstacle(coordinator, len(coordinator.row_counts), "sites")


METHODS = {
    method.name: method
    for method in (
        MethodSpec("global"),
        MethodSpec("local-ensemble", train=train_alone, obstacles=(_needs_parts, local_obstacle, _own_members_fit)),
        MethodSpec("global-ensemble", train=train_global_ensemble, obstacles=(ensemble_obstacle, _all_members_fit)),
        MethodSpec(
            "coordinators-fixed",
            schedule=fixed_groups,
            obstacles=(_needs_parts, coordinators_obstacle, members_obstacle),
        ),
        MethodSpec(
            "coordinators-random",
            train=train_random_groups,
            obstacles=(_needs_parts, moving_obstacle, coordinators_obstacle, members_obstacle),
        ),
        MethodSpec("mc-dropout", posterior=dropout_posterior, obstacles=(dropout_obstacle,)),
        MethodSpec("swag", posterior=swag_posterior, obstacles=(partial(round_obstacle, moments=True), draws_obstacle)),
        MethodSpec("swag-rounds", posterior=swag_rounds_posterior, obstacles=(draws_obstacle,)),
        MethodSpec(
            "rotating-ensemble",
            schedule=rotating,
            obstacles=(_needs_parts, moving_obstacle, ensemble_obstacle, members_obstacle),
        ),
        MethodSpec("laplace", posterior=laplace_posterior, obstacles=(laplace_obstacle, draws_obstacle)),
        MethodSpec(
            "cross-ensemble",
            train=train_on_folds,
            posterior=cross_posterior,
            obstacles=(cross_obstacle, _all_members_fit),
            cross=True,
        ),
        MethodSpec("one-round", train=solve_head, obstacles=(one_round_obstacle,), by_default=features_are_fixed),
        MethodSpec("pooled", train=train_pooled, obstacles=(pooled_obstacle, _needs_parts)),
    )
}


def needs_parts_of_workers(method: str) -> bool:
    """Whether a built-in method cannot run under masks."""
    return method in METHODS and _needs_parts in METHODS[method].obstacles


def applicable(methods: Mapping[str, tuple[MethodSpec, Coordinator]], asked: Sequence[str] | None) -> list[str]:
    """Return the methods that can run in this job. One that cannot is refused if it was asked for, or else skipped.

    Those that are skipped for the same reason share a warning.
    """
    running, skipped = [], dict[str, list[str]]()
    for name, (method, coordinator) in methods.items():
        if asked is None and not method.by_default(coordinator):
            continue
        if (obstacle := method.obstacle(coordinator) or round_obstacle(coordinator)) is None:
            running.append(name)
        # A simulation's config, which may list pooled, serves real sites too.
        elif asked is None or (method.name == "pooled" and len(set(asked)) > 1):
            skipped.setdefault(obstacle, []).append(method.name)
        else:
            raise FeduqError(f"{method.name} cannot run: {obstacle}.")
    for obstacle, (first, *others) in skipped.items():
        warn(f"{first} is skipped: {obstacle}." + (f" The same goes for {', '.join(others)}." if others else ""))
    return running

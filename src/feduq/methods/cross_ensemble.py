"""`cross-ensemble`: each member leaves one fold out, so that all rows train and all rows calibrate.

A row is scored by the one member that never saw it, and the answer for a new row is the members' mean. One member is a
little worse than that mean, so thresholds from those scores err on the safe side. Cross-conformal sets (Vovk 2015) are
the nearest kin that has a theorem.
"""

from dataclasses import replace

from feduq.errors import FeduqError
from feduq.federation.coordinator import Coordinator
from feduq.federation.schedules import independent
from feduq.methods.ensembles import ensemble_obstacle
from feduq.methods.method_spec import Fitted
from feduq.models.posterior import Posterior
from feduq.statistics.counts import MemberRows

NAME = "cross-ensemble"
FOLDS = 5  # by default


def train_on_folds(coordinator: Coordinator) -> Fitted:
    """Train the members side by side, each at the workers that have rows outside its fold."""
    workers, members = coordinator.workers, range(coordinator.settings.members)
    coordinator = replace(coordinator, plan=replace(coordinator.plan, cross_folds=len(members)))
    if not workers.roster:  # under masks every site takes part in every sum, and weights itself
        least, counts = coordinator.network.least_rows, workers.by_worker(MemberRows(len(members)), coordinator.setup)
        rows = {m: {name: int(own[m]) for name, own in counts.items() if own[m] >= least} for m in members}
        if not all(rows.values()):
            raise FeduqError(f"{NAME} needs rows in several folds, but all are in one. Name another method.")
        able = {name: int(own.max()) for name, own in counts.items() if own.max() >= least}
        coordinator = replace(coordinator, row_counts=able, member_rows=rows)
    schedule = independent(coordinator.participants, members, coordinator.member_rows)
    return Fitted.of(coordinator, coordinator.train(NAME, schedule, coordinator.starts(members)))


def cross_posterior(fitted: Fitted) -> Posterior:
    """Return the members with their folds. If one were missing, the others would be taken for the wrong folds'."""
    if len(fitted.members) < fitted.coordinator.settings.members:
        raise FeduqError(f"A member of {NAME} got no sound update. Try a lower lr.")
    return Posterior(fitted.members, cross=True)


def cross_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the job cannot have folds, or None."""
    if coordinator.setup.private:
        return "with epsilon a row would pay for each member that it trains"
    if not coordinator.setup.holdout.share:
        return "it calibrates on all rows, and calibration_share is 0"
    start, members = coordinator.start, coordinator.settings.members
    if start is not None and not (
        coordinator.setup.holdout.doubt or (coordinator.start_crosses and len(start) == members)
    ):
        return "the model to start from has trained on rows of its folds"
    if members < 2:
        return "it needs at least two members"
    return ensemble_obstacle(replace(coordinator, plan=replace(coordinator.plan, cross_folds=members)))

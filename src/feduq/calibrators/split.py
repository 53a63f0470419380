"""Calibrating any method's posterior, from the workers' sums alone."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from feduq.calibration.conformal import Histogram, least_threshold
from feduq.calibration.detector import Detector
from feduq.calibration.projection import Projection
from feduq.calibration.promises import Histograms, Promises, keep_promises
from feduq.calibration.sample_size import warn_of_unkept
from feduq.calibration.scaling import SLOPES, LogLoss, Scaling, recalibrate_probabilities, stretched
from feduq.calibration.statuses import Calibrated, with_true_risks
from feduq.errors import Diverged, listing, warn_on_card
from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import Setup, Workers
from feduq.federation.queries import Query, Statistic
from feduq.federation.traffic import Cost, Metered
from feduq.models.posterior import Posterior
from feduq.preprocessing.schema_inference import DataSummary
from feduq.statistics.held_out import (
    AnswerCounts,
    LatestScores,
    LogLossDerivatives,
    PartHistograms,
    ScoreHistograms,
    SlopeDerivatives,
    StandardisedErrors,
    TrainingPartHistograms,
)
from feduq.statistics.second_moments import FeatureSums, FoldSums

_SCALING_ROWS = 50  # that give a 90th percentile
_MOST_INTERCEPTS = 20  # classes. The sums for an intercept of each grow with the square of their number.


@dataclass(frozen=True)
class _AtWorkers:
    """A posterior's held-out rows, which stay at the workers."""

    workers: Workers
    setup: Setup
    posterior: Posterior

    def histograms(self, calibrated: Calibrated, scaling: Scaling, promises: Promises) -> Histograms:
        return self.workers.total(ScoreHistograms(self.posterior, calibrated, scaling, promises), self.setup)

    def answer_counts(self, calibrated: Calibrated, max_error: float) -> Tensor:
        return self.workers.total(AnswerCounts(self.posterior, calibrated, max_error), self.setup)


class SplitCalibrator:
    """Fits the distance, the scaling and the thresholds for one posterior after another."""

    def __init__(
        self, coordinator: Coordinator, summary: DataSummary, promises: Promises, stretch: bool, projection: Projection
    ) -> None:
        self._coordinator, self._summary, self._promises = coordinator, summary, promises
        self._stretch, self._projection = stretch, projection
        self._known: list[tuple[Tensor, Detector, Cost]] = []  # for methods that share a first member

    def calibrate(self, method: str, posterior: Posterior) -> tuple[Calibrated, str | None]:
        """A private job gets nothing here, since these sums have no noise. No held-out rows give no thresholds."""
        coordinator, setup, promises = self._coordinator, self._coordinator.setup, self._promises
        if setup.private:
            return Calibrated(), None
        task, scaling = setup.schema.task, with_true_risks(None, coordinator.plan.class_weights).scaling
        grids = [LogLossDerivatives(posterior, scaling, SLOPES, task.outputs <= _MOST_INTERCEPTS)]
        grids += [] if posterior.cross else [SlopeDerivatives(posterior, scaling, SLOPES, False)]
        spreads = StandardisedErrors(posterior)
        fits: dict[str | None, list[Query[Any]]] = {"logistic": [*grids], "stretch": [spreads] * self._stretch}
        following = fits.get(task.scaling_fit, [])
        detector, cost = self._detector(posterior, following if setup.holdout.share else [])
        workers = Metered(coordinator.workers)
        detector = self._scaled(workers, posterior, detector) if detector and detector.layers else detector
        calibrated, doubt = with_true_risks(detector, coordinator.plan.class_weights), None
        if setup.holdout.share:
            risks = scaling
            if task.scaling_fit == "logistic":
                risks, scaling = self._fitted_risks(workers, grids)
            elif following:
                errors = workers.total(spreads, setup)
                risks = scaling = stretched(errors.rows, float(errors.squares))
            calibrated, absent = replace(calibrated, scaling=risks), self._absent
            rows, unseen = _AtWorkers(workers, setup, posterior), self._summary.unseen_shares
            calibrated, found = keep_promises(rows, calibrated, scaling, promises, unseen)
            if posterior.cross and setup.holdout.by == "time":
                latest = workers.total(LatestScores(posterior, calibrated, scaling, promises), setup)
                calibrated = _also_covering(calibrated, latest.scores, promises.coverage)
            warn_of_unkept(promises, calibrated, found, task, None if posterior.cross else setup.holdout.share)
            doubt = _no_guarantee(found.withheld, list(self._absent - absent), posterior.cross)
        cost += workers.cost
        return replace(calibrated, bytes=cost.bytes_up + cost.bytes_down), doubt

    def _scaled(self, workers: Workers, posterior: Posterior, detector: Detector) -> Detector:
        """Scale the detector's parts on held-out rows that set no threshold, or on training rows if those are few."""
        setup = self._coordinator.setup
        kinds = [PartHistograms] * bool(setup.holdout.share) + [TrainingPartHistograms] * (not posterior.cross)
        for kind in kinds:
            found = workers.total(kind(posterior, Calibrated(detector)), setup)
            if (rows := int(found.filled[1].sum()) // found.groups) >= _SCALING_ROWS:
                break
        # An unsure answer for a row of columns is ambiguous, and not unfamiliar.
        return detector.scaled(found, len(setup.schema.encoder.shape) > 1) if rows else detector

    def _fitted_risks(self, workers: Workers, grids: Sequence[LogLossDerivatives]) -> tuple[Scaling, Scaling]:
        """Return the scaling of the answers, which all held-out rows fit, and that of the conformal scores.

        With one split the second of the `grids` fits the latter, on rows that set no threshold. So coverage is exact.
        """
        setup, summary, (first, *_) = self._coordinator.setup, self._summary, grids
        complete = sum(summary.class_counts) == sum(summary.row_counts.values())  # no site has withheld a count
        counts = summary.class_counts if complete else ()

        def total(scaling: Scaling) -> LogLoss:
            return workers.total(LogLossDerivatives(first.posterior, scaling), setup)

        sums = [workers.total(grid, setup) for grid in grids]
        fitted = [recalibrate_probabilities(total, first.scaling, own, counts) for own in sums]
        if self._coordinator.plan.class_weights and not first.biases:  # a network takes the weights in only in part
            return recalibrate_probabilities(total, fitted[0], counts=counts), fitted[-1]
        return fitted[0], fitted[-1]

    @property
    def _absent(self) -> Counter[str]:
        """The number of exchanges that each real site has missed so far."""
        return Counter(self._coordinator.workers.remarks.get("absent", {}))

    def _detector(self, posterior: Posterior, following: list[Query[Any]]) -> tuple[Detector | None, Cost]:
        """Return the posterior's detector and its cost.

        It is fitted once for the same weights. The `following` queries travel with its own.
        """
        members, coordinator = posterior.members[: None if posterior.cross else 1], self._coordinator
        for known, detector, cost in self._known:
            if known.equal(members.floats):
                return detector, cost
        first = FeatureSums(Posterior(members[:1]), self._projection)
        statistic: Statistic[Any] = FoldSums(posterior, self._projection) if posterior.cross else first
        coordinator.workers.ask_ahead([statistic, *following], coordinator.setup)
        reply, cost = coordinator.total(statistic)
        parts = [reply[str(member)] for member in range(len(members))] if posterior.cross else [reply]
        if not all(sums.counts.any() for sums in parts):
            warn_on_card(
                "shortfall",
                "The training rows are too few for a distance that gives none of them away, so unfamiliar rests on "
                "how unsure the model is.",
            )
            return None, cost
        if not all(sums.gram.isfinite().all() for sums in parts):
            raise Diverged("Training diverged: the model's outputs are not finite. Try a lower learning rate (lr).")
        relative = coordinator.setup.schema.encoder.suits_relative_distance(int(parts[0].counts.count_nonzero()))
        detector = first.detector(coordinator.network, parts, relative)
        self._known.append((members.floats.clone(), detector, cost))
        return detector, cost


def _also_covering(calibrated: Calibrated, latest: Histogram, coverage: float) -> Calibrated:
    """Return the calibration with thresholds that also cover the latest stretch.

    Only that stretch lies beyond its member's training, as new rows will. Under a trend the others are easier.
    """
    own = calibrated.calibration
    assert own is not None
    needed = own.thresholds.new_tensor([least_threshold(scores, coverage) for scores in latest.tallies()])
    return replace(
        calibrated, calibration=replace(own, thresholds=own.thresholds.maximum(needed.view_as(own.thresholds)))
    )


def _no_guarantee(withheld: int, absent: list[str], cross: bool) -> str | None:
    """Return why the thresholds do not stand for all workers' rows, or None if they do."""
    if withheld:
        more = "Use larger subgroups," if cross else "Raise calibration_share, use larger subgroups,"
        return (
            f"This model has no coverage guarantee: sites withheld {withheld:,} of the rows that set its thresholds, "
            f"since those, or their subgroup, were fewer than a site's --min-rows. {more} "
            "or let those sites run feduq calibrate."
        )
    if absent:
        return (
            f"This model has no coverage guarantee for rows like those of {listing(absent)}, which did not answer when "
            "its thresholds were set. Such a site can run feduq calibrate."
        )
    return None

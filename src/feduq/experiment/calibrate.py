"""Calibrating any method's posterior, from the workers' sums alone."""

import torch
from torch import Tensor

from feduq.calibration.conformal import exact, thresholds
from feduq.calibration.mahalanobis import Distance, fit_distance
from feduq.calibration.statuses import Calibrated, Calibration
from feduq.calibration.temperature import best_temperature
from feduq.errors import Diverged, FeduqError
from feduq.federation.coordinator import Coordinator
from feduq.federation.traffic import Cost, Metered
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.statistics.feature_sums import FeatureSums
from feduq.statistics.score_histograms import ScoreHistograms
from feduq.statistics.temperature_derivatives import TemperatureDerivatives


class Calibrator:
    """Fits the distance, the temperature and the thresholds for one posterior after another."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._distances: list[
            tuple[Tensor, Distance, Cost]
        ] = []  # methods that share a first member share its distance

    def calibrate(self, posterior: Posterior) -> Calibrated:
        """Return the posterior's distance, temperature and thresholds, with the bytes that they cost.

        A private job gets none of them, and a job that holds no rows out gets only the distance.
        """
        settings, setup = self._coordinator.settings, self._coordinator.setup
        if setup.private:
            return Calibrated()
        (distance, cost), calibration = self._distance(posterior.members[:1]), None
        if setup.holdout.share:
            workers, temperature = Metered(self._coordinator.workers), 1.0
            if setup.schema.classes:
                temperature = best_temperature(workers.total(TemperatureDerivatives(posterior), setup))
            by_class = settings.coverage_by == "class" and bool(setup.schema.classes)
            held_out = workers.total(ScoreHistograms(posterior, temperature, by_class, distance), setup)
            calibration = Calibration(
                torch.tensor(temperature, dtype=torch.float64),
                thresholds(held_out.scores, exact(settings.coverage)),
                thresholds(held_out.distances, 1 - exact(settings.false_alarms))[0],
            )
            cost += workers.cost
        return Calibrated(distance, calibration, cost.bytes_up + cost.bytes_down)

    def _distance(self, member: State) -> tuple[Distance, Cost]:
        """Return the Mahalanobis distance of one member, [1], and its cost. It is fitted once for the same weights."""
        for known, distance, cost in self._distances:
            if known.equal(member.floats):
                return distance, cost
        sums, cost = self._coordinator.total(FeatureSums(Posterior(member)))
        if not sums.counts.any():
            raise FeduqError("Every site withheld the sums that distance needs: none has enough rows of any class.")
        if not sums.gram.isfinite().all():
            raise Diverged("Training diverged: the model's outputs are not finite. Try a lower learning rate (lr).")
        inputs = self._coordinator.setup.schema.encoder.distance_inputs
        distance = fit_distance(sums.counts, sums.sums, sums.gram, inputs)
        self._distances.append((member.floats.clone(), distance, cost))
        return distance, cost

"""Calibrating any method's posterior, through the workers' sums alone."""

from dataclasses import dataclass, replace

import torch

from feduq.calibration.conformal import exact, thresholds
from feduq.calibration.mahalanobis import Distance, fit_distance
from feduq.calibration.statuses import Calibration
from feduq.calibration.temperature import best_temperature
from feduq.errors import Diverged, FeduqError
from feduq.federation.coordinator import Coordinator
from feduq.federation.sums import total
from feduq.federation.traffic import Metered
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State


@dataclass(frozen=True)
class Calibrated:
    distance: Distance | None  # None in a private run, whose workers send no sums
    calibration: Calibration | None  # None where no rows are held out
    bytes: int  # up and down


class Calibrator:
    def __init__(self, coordinator: Coordinator) -> None:
        self._metered = Metered(coordinator.workers)
        self._coordinator = replace(coordinator, workers=self._metered)
        self._distances: list[tuple[State, Distance, int]] = []  # methods that share a first member share its distance

    def __call__(self, posterior: Posterior) -> Calibrated:
        if self._coordinator.setup.private:
            return Calibrated(None, None, 0)
        distance, sent = self._distance(posterior.members[:1])
        before = self._sent
        calibration = self._calibration(posterior, distance) if self._coordinator.setup.holdout.share else None
        return Calibrated(distance, calibration, sent + self._sent - before)

    @property
    def _sent(self) -> int:
        return self._metered.up + self._metered.down

    def _distance(self, member: State) -> tuple[Distance, int]:
        for known, distance, sent in self._distances:
            if known.floats.equal(member.floats):
                return distance, sent
        before, sums = self._sent, total(self._coordinator.measure("class_sums", member=member))
        if not sums:
            raise FeduqError("Every site withheld the sums that distance needs: none has enough rows of any class.")
        if not sums["gram"].isfinite().all():
            raise Diverged("Training diverged: the model's outputs are not finite. Try a lower learning rate (lr).")
        distance = fit_distance(sums, self._coordinator.setup.schema)
        self._distances.append((State(member.floats.clone(), member.integers), distance, self._sent - before))
        return distance, self._sent - before

    def _calibration(self, posterior: Posterior, distance: Distance) -> Calibration:
        coordinator, settings, schema = self._coordinator, self._coordinator.settings, self._coordinator.setup.schema
        temperature = 1.0
        if not schema.regression:
            temperature = best_temperature(total(coordinator.measure("temperature", posterior=posterior))["sums"])
        by_class = settings.coverage_by == "class" and not schema.regression
        arguments = {"temperature": temperature, "by_class": by_class, "distance": distance}
        replies = [reply for _, reply in coordinator.measure("scores", posterior=posterior, **arguments)]
        return Calibration(
            torch.tensor(temperature, dtype=torch.float64),
            thresholds((r["scores"] for r in replies), exact(settings.coverage), schema.outputs if by_class else 1),
            thresholds((r["distances"] for r in replies), 1 - exact(settings.false_alarms))[0],
        )

"""Calibrating a private job's methods, each by one noisy release on the held-out rows."""

import math
from dataclasses import replace

from feduq.calibration.detector import Detector
from feduq.calibration.mahalanobis import distance_from_middle
from feduq.calibration.private_calibration import from_private_sums
from feduq.calibration.projection import UNPROJECTED
from feduq.calibration.promises import Promises
from feduq.calibration.statuses import Calibrated
from feduq.checkpoints.runs import RunCheckpoints
from feduq.errors import listing, warn
from feduq.federation.coordinator import Coordinator
from feduq.federation.protocol import Noise
from feduq.models.posterior import Posterior, Sampler
from feduq.privacy.accounting import merged
from feduq.privacy.budget import release_noise
from feduq.statistics.private_release import PrivateRelease
from feduq.tasks.task import Task

_MORE = "Raise epsilon or calibration_share, or use fewer workers"


class PrivateCalibrator:
    """The held-out rows' own budget. No row both trains and is held out, so each side may spend all of epsilon.

    In a simulation each method has that budget for itself. Real sites have one for the `methods` together. A release
    is charged before it is asked for and stored when it comes, so a resumed job never asks twice.
    """

    def __init__(
        self, coordinator: Coordinator, store: RunCheckpoints | None, methods: int, promises: Promises
    ) -> None:
        self._coordinator, self._store, self._promises, settings = coordinator, store, promises, coordinator.settings
        assert settings.epsilon
        assert settings.delta
        releases = 1 if coordinator.simulated else methods
        self._noise = release_noise(releases, settings.epsilon, settings.delta, coordinator.workers.ceilings)
        self._charged: dict[str, Noise] = store.recall_releases() if store else {}

    def history(self, method: str | None = None) -> list[Noise]:
        """Return the releases that are charged to a method's budget, or with None all of them."""
        shared = method is None or not self._coordinator.simulated
        return list(merged(noise for name, noise in self._charged.items() if shared or name == method))

    def calibrate(self, method: str, posterior: Posterior) -> tuple[Calibrated, None]:
        """Return the method's calibration, and warn of a threshold that the noise leaves infinite."""
        coordinator, store, detector = self._coordinator, self._store, self._declared_detector(posterior)
        promises = self._promises
        if method not in self._charged:
            self._charged[method] = replace(self._noise, steps=1)
            if store:
                store.record_releases(self._charged)
            sums, cost = coordinator.total(
                PrivateRelease(posterior, Calibrated(detector), promises.by_class, self._noise)
            )
            traffic = cost.bytes_up + cost.bytes_down
            if store:
                store.record_sums(method, sums, traffic)
        elif store and (stored := store.recall_sums(method)):
            sums, traffic = stored
        else:
            warn(f"{method} has no statuses: the job stopped during its one release on the held-out rows.")
            return Calibrated(), None
        task = coordinator.setup.schema.task
        calibrated = from_private_sums(sums, self._charged[method].multiplier, promises, detector, task)
        _warn_of_infinite(method, calibrated, task, promises)
        return replace(calibrated, bytes=traffic), None

    def _declared_detector(self, posterior: Posterior) -> Detector | None:
        """Return a table's distance from the middle of its declared ranges. Other rows have none that is public."""
        network = self._coordinator.network
        schema, x = network.schema, network.example(2)
        if not schema.features or schema.encoder.distance_inputs != math.prod(schema.encoder.shape):  # only columns
            return None
        inputs = schema.encoder.distance_inputs
        features = Sampler(network, Posterior(posterior.members[:1])).with_features(x).features[0]
        distance = distance_from_middle(UNPROJECTED.vectors(features, x, inputs).shape[1], inputs, len(schema.features))
        return Detector((distance,)) if distance else None


def _warn_of_infinite(method: str, calibrated: Calibrated, task: Task, promises: Promises) -> None:
    assert calibrated.calibration
    infinite = calibrated.calibration.thresholds[0].isinf().tolist()
    few = f"{method}: beside the noise of epsilon, too few rows are held out for"
    if promises.by_class and any(infinite):
        names = listing(label for label, own in zip(task.classes, infinite, strict=True) if own)
        warn(
            f"{few} the coverage of {names}. Such a class is in every set, so other answers are ambiguous. "
            f"{_MORE}, or set coverage_by to overall."
        )
    elif any(infinite):
        outcome = task.unbounded.capitalize()
        warn(f"{few} a coverage of {promises.coverage}. {outcome}. {_MORE}.")
    elif never := [f'"{task.classes[k]}"' for k in calibrated.calibration.never_ok]:
        warn(
            f"{method}: no answer {listing(never)} can be ok, since the noisy counts of the held-out rows show no "
            f"confidence at which at most {1 - promises.coverage:.3g} of them are wrong. {_MORE}, or lower coverage."
        )
    if math.isinf(calibrated.calibration.familiar):
        warn(f"{few} false_alarms of {promises.false_alarms}. No answer will be marked unfamiliar. {_MORE}.")

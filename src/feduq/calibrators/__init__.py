"""The ways to calibrate a posterior from the workers' sums. They differ in where those come from."""

from typing import Protocol

from feduq.calibration.statuses import Calibrated
from feduq.models.posterior import Posterior


class Calibrator(Protocol):
    """Calibrates one method's posterior after another."""

    def calibrate(self, method: str, posterior: Posterior) -> tuple[Calibrated, str | None]:
        """Return the posterior's calibration, and why its guarantee does not hold, if it does not."""

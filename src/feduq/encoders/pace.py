"""How far apart in time the rows of training's logs lay, and whether those of another log do too."""

from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Array
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import key
from feduq.errors import Refusal

_FEWEST_STEPS = 20  # from which a whole log is judged
_UNITS = {"days": 2.0, "hours": 2 / 24, "minutes": 2 / 1440}  # each serves from two of it on


@dataclass(frozen=True)
class Pace:
    """The steps between distinct times, in days for dates and otherwise in the column's own unit."""

    column: str
    dates: bool
    step: float = 0.0  # the usual one
    steps: tuple[float, float] = (0.0, 0.0)  # the range in which a log's median step may lie
    rates: tuple[float, float] = (0.0, 0.0)  # the same for a window's mean step
    pause: float = 0.0  # a longer step begins a new recording; with 0, each log goes by its own steps

    def applies_to(self, time: Column) -> bool:
        """Whether a log's time is in the same unit, as dates are under any name."""
        return time.mostly("date") if self.dates else key(time.name) == key(self.column) and time.mostly("number")

    def check(self, steps: Array, origin: str) -> None:
        """Refuse a log that has another rate throughout."""
        if len(steps := steps[steps > 0]) >= _FEWEST_STEPS and not (
            self.steps[0] <= (usual := float(np.median(steps))) <= self.steps[1]
        ):
            advice = "A window would span another time, so resample the log, or train a model at its rate."
            raise Refusal(f"{origin}: {self.describe(usual)}. {advice}", f"Its log has another rate. {advice}")

    def describe(self, step: float) -> str:
        """Say how a step differs from the usual one."""
        return f"{self.column} moves on by {self._shown(step)} at a step (usually {self._shown(self.step)})"

    def _shown(self, step: float) -> str:
        if not self.dates:
            return f"{step:.3g}"
        unit, two = next(((unit, two) for unit, two in _UNITS.items() if step >= 0.99 * two), ("s", 2 / 86400))
        return f"{2 * step / two:.3g} {unit}"

"""The test rows of a comparison, as a rule by which each worker finds its own without another's rows."""

from dataclasses import dataclass, field

import numpy as np

from feduq.data.holdout import Holdout, draw_lots
from feduq.data.rows import Array, Rows
from feduq.data.splits import random_share
from feduq.data.times import ages_by_position, whole_blocks
from feduq.errors import Refusal
from feduq.seeds import derive, stream

_MOST_ROWS = 10**8  # of one worker


@dataclass(frozen=True)
class HeldBack:
    """The rule for holding rows back from all of a job: its schema, its training and its calibration.

    `units` has the share, and says whether rows, groups or the latest stretch of time are taken.
    """

    units: Holdout
    sizes: dict[str, int] = field(hash=False)  # each worker's rows

    def __post_init__(self) -> None:
        """Raise ValueError for a rule that no job makes, so that a site rejects a request with it."""
        units = self.units
        plain = units.by != "worker" and not (units.secret or units.content) and (not units.clock or units.clock.cuts)
        if not (plain and 0 < units.share < 1 and all(0 < size <= _MOST_ROWS for size in self.sizes.values())):
            raise ValueError("the rule for holding rows back is of no known kind")

    def marks(self, worker: str, rows: Rows) -> Array:
        """Return a mask of the worker's test rows, [N]."""
        units = self.units
        if self.sizes.get(worker) != len(rows):
            raise Refusal("The rule for holding rows back is meant for other rows.")
        if units.by == "time":
            if clock := units.clock:
                ages = np.interp(clock.times(rows), clock.cuts, np.linspace(1, 0, len(clock.cuts)))
            else:
                ages = ages_by_position(rows)
            return whole_blocks(rows, ages, np.full(len(rows), 0.5)) < units.share
        if units.grouped(rows).groups is not None:
            lots = Holdout(1.0, group_seed(units.seed), by=units.by, group=units.group, salt=units.salt)
            return draw_lots(worker, rows, lots) < units.share
        rng = stream(units.seed, "test")  # from which all workers draw in turn, as in `splits.hold_back`
        for name in sorted(self.sizes):
            if name < worker:
                random_share(self.sizes[name], units.share, rng)
        return random_share(len(rows), units.share, rng)


def group_seed(seed: int) -> int:
    """Return the seed of the groups' lots for testing, which must not be their lots for calibration."""
    return derive(seed, "test")

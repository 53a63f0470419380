"""Telling whether a target's course over the months is a season, or only the steps of a trend."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from feduq.data.tables.cells import Column
from feduq.data.tables.unit_columns import as_numbers

_YEAR = 365.25
_LEAST_YEARS, _LEAST_ROWS = 1.5, 30
_MOST_YEARS = 3  # of k years, the months can take up only 1 / k² of a trend's variance
_SEASON_WEIGHT = 4  # a season that is left out would fail whole months, at its peaks


@dataclass(frozen=True)
class TrendOutweighsSeason:
    """Judges a column of dates by the target's ranks, fitted as a straight line plus an offset for each month."""

    target: Column

    def __call__(self, column: Column) -> bool:
        """Whether knowing the month would clearly make the answers for the next month worse.

        With k years of rows, all rows lie k / 2 years back on average, and those of the next month's name (k + 1) / 2.
        So under a slope b the month adds b²(2k + 1) / 4 to the squared error, and takes away the season's variance.
        """
        rows = pd.DataFrame({"years": as_numbers(column) / _YEAR, "y": as_numbers(self.target)}).dropna()
        if len(rows) < _LEAST_ROWS or not _LEAST_YEARS <= (span := rows["years"].std() * np.sqrt(12)) < _MOST_YEARS:
            return False
        rows["y"] = rows["y"].rank()
        months = rows.groupby(np.floor(rows["years"] % 1 * 12))
        _, _, without = _line(rows - rows.mean(), 1)
        slope, error, within = _line(rows - months.transform("mean"), months.ngroups)
        return bool(abs(slope) > 2 * error and slope**2 * (2 * span + 1) / 4 > _SEASON_WEIGHT * (without - within))


def _line(offsets: pd.DataFrame, means: int) -> tuple[float, float, float]:
    """Return the slope, its standard error and the variance that is left, for offsets from that many means."""
    years, y = offsets.to_numpy().T
    squares = max(years @ years, 1e-12)
    slope = years @ y / squares
    left = np.square(y - slope * years).sum() / (len(y) - means - 1)
    return slope, np.sqrt(left / squares), left

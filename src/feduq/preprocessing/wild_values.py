"""Warning of values that lie so far from all others in their column that they are likely to be typing errors."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Rows
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature, feature_values, shown
from feduq.errors import listing, warn_of_data
from feduq.preprocessing.distributions import Distribution

_MOST_COLUMNS = 5  # that get a warning of their own


@dataclass(frozen=True)
class WildValues:
    """The wild values of one column: how many there are, and the range outside which they lie."""

    feature: Feature | None  # None for the target
    count: int
    low: float
    high: float

    @staticmethod
    def of(feature: Feature | None, distribution: Distribution) -> list["WildValues"]:
        """Return the column's wild values as a list of one, or an empty list if it has none."""
        if not (distribution.rows and distribution.plausible):
            return []
        return [WildValues(feature, distribution.rows - distribution.without_wild.rows, *distribution.plausible)]

    def places(self, rows: Rows) -> Iterator[str]:
        """Describe the first of these values among the rows, if there is any."""
        values = feature_values(self.feature, rows.x) if self.feature else rows.labels.astype(float)
        for row in np.flatnonzero((values < self.low) | (values > self.high))[:1].tolist():
            if isinstance(table := rows.x, Table):
                name = self.feature.name if self.feature else str(table.cells.settings.target)
                yield table.cells.column(name).cell(int(table.rows[row]))
            else:
                yield f"{rows.origin}: the target {values[row]:g}"


def warn_of_wild_values(found: list[WildValues], worker_rows: Iterable[Rows], binned: bool) -> None:
    """Name a wild cell of each column. Where the rows are at real sites, say only between what the others lie."""
    for wild in found[:_MOST_COLUMNS]:
        advice = "Correct it, or pass --missing if it is a code for a gap." if wild.feature else "Correct it."
        if wild.feature and not binned:
            advice += " With numbers = standard it flattens the whole column, and with bins it does not."
        column = f'"{wild.feature.name}"' if wild.feature else "the target"
        shareable = f"Some values of {column} lie far from all others, and may be mistakes."
        if place := next((place for rows in worker_rows for place in wild.places(rows)), None):
            more = f", as {'does 1' if wild.count == 2 else f'do {wild.count - 1:,}'} more" if wild.count > 1 else ""
            warn_of_data(f"{place} lies far from all other values{more}. {advice}", shareable)
        else:
            low, high = (shown(wild.feature, float(f"{end:.5g}")) for end in (wild.low, wild.high))
            count = "1 value" if wild.count == 1 else f"{wild.count:,} values"
            message = f"At some site, {column} has {count} far from all others, outside {low} to {high}. {advice}"
            warn_of_data(message, shareable)
    if more_columns := [wild.feature.name for wild in found[_MOST_COLUMNS:] if wild.feature]:
        warn_of_data(f"These columns also have values that lie far from all others: {listing(more_columns)}.")

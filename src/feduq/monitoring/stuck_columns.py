"""Finding a column that has gone empty or holds one value, in all rows or at either end of a file.

A number that sticks near its mean, or a rare value that stops, moves the mean and the shares too little to count.
"""

import math
from dataclasses import dataclass

import numpy as np

from feduq.data.rows import Array
from feduq.encoders.feature import Feature
from feduq.monitoring.two_sample_tests import Change, Moments, Shares

_SHORTEST = 20  # rows of a run
_FEWEST_TURNS = 10  # of a column, by which it shows how long its runs usually are
_SURELY_OTHER = 0.025  # of the rows have another value than any one, unless the column is known to rest
_MAYBE_OTHER = 0.01  # the same for a value at which a declared column may rest
_LONGER = 3  # times the longest other run
_LASTING, _NEARER = 5, 0.25  # where no other run has that many rows, a run needs that much to be taken as usual


@dataclass
class Runs:
    """The runs of equal values in a column so far, in the order of its rows."""

    min_rows: int  # of a run that may be told
    first: tuple[float, int] = (math.nan, 0)  # a value and its rows, once another has followed
    last: tuple[float, int] = (math.nan, 0)
    longest: int = 0  # of those between
    rises: int = 0
    falls: int = 0

    def add(self, values: Array) -> None:
        """Go on with the next rows. Those with NaN are passed over."""
        if not len(values := values[~np.isnan(values)]):
            return
        value, rows = self.last if self.last[1] else (values[0], 0)
        values = np.append(value, values)
        starts = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
        lengths, rises = np.diff(starts, append=len(values)), int((values[1:] > values[:-1]).sum())
        lengths[0] += rows - 1
        if begins := len(starts) > 1 and not self.first[1]:
            self.first = float(value), int(lengths[0])
        self.longest = int(lengths[begins:-1].max(initial=self.longest))
        self.last = float(values[-1]), int(lengths[-1])
        self.rises, self.falls = self.rises + rises, self.falls + len(starts) - 1 - rises


def stuck_throughout(feature: Feature, own: Moments | Shares, sums: Array, level: float) -> list[Change]:
    """Return a change if all rows have one value, and chance would hardly have drawn such rows from the reference."""
    rows = own.count(sums)
    if isinstance(own, Shares):
        if np.count_nonzero(sums) > 1 or (feature.kind != "category" and not sums[1]):
            return []
        value = float(sums.argmax())
        others = 1 - own.shares[int(value)]
        if own.declared:
            others = _MAYBE_OTHER if own.names[int(value)] in feature.places else 2 * _SURELY_OTHER
    else:
        now = own.figures(sums)[1]
        if now["std"] > 1e-6 * max(own.std, abs(now["mean"] - own.mean)):
            return []
        value = 0.0 if abs(now["mean"]) < 1e-9 * (own.std + abs(own.mean)) else now["mean"]
        others = _least_other(feature, own, value)
    # Fisher's exact test comes to about this: each row with another value would have fallen into the reference.
    p_value = (1 - others) ** rows if own.declared else (1 + rows / own.rows) ** -(others * own.rows)
    text = f"all {rows:,} rows are {_shown(own, value)}"
    return [Change(math.pi, float(p_value), True, text)] * bool(p_value < level)


def stuck_at_an_end(feature: Feature, own: Moments | Shares, sums: Array, runs: Runs, level: float) -> list[Change]:
    """Return a change for a run at the file's end, or at its start if the newest rows come first.

    It must be far longer than the column's other runs, so that a value that always lasts is no alarm, and neither is a
    sorted file. If the lengths have an exponential tail, the longest of n tells that tail's scale.
    """
    turns = min(runs.rises, runs.falls) - len(feature.categories)
    changes, rows = [], own.count(sums)
    for end, (value, length) in (("last", runs.last), ("first", runs.first)):
        is_filled = isinstance(own, Shares) and feature.kind != "category" and not value
        if turns < _FEWEST_TURNS or length < max(_SHORTEST, runs.min_rows, _LONGER * runs.longest) or is_filled:
            continue
        p_value = min(1.0, 2 * float(turns) ** (1 - length / runs.longest))
        if p_value < level and not _is_usual(own, sums, value, length, _NEARER if runs.longest < _LASTING else 1):
            text = f"the {end} {length:,} {'filled ' * isinstance(own, Moments)}rows are all {_shown(own, value)}"
            changes.append(Change(2 * math.asin(math.sqrt(min(1.0, length / rows))), p_value, True, text))
    return changes


def _least_other(feature: Feature, own: Moments, value: float) -> float:
    """Return the least share of the reference's rows that have another value."""
    offset = abs(value - own.mean)
    if own.declared:  # a range ends two standard deviations from its middle
        return _MAYBE_OTHER if value == 0 or offset >= 1.99 * own.std else 2 * _SURELY_OTHER
    if own.usual:
        least = _SURELY_OTHER
    elif own.mostly_one_value:  # to hold its variance, half as many rows would have to lie beyond the bins
        around = feature.edges and feature.edges[0] < value < feature.edges[-1]
        least = min(_SURELY_OTHER, own.std**2 / max((end - value) ** 2 for end in feature.edges) / 2) if around else 0
    else:
        is_flag = math.isclose(own.std**2, offset * (1 - offset), rel_tol=0.2)
        was_constant = feature.std == 1 and offset < 1e-6 * max(1, abs(value))
        least = 0 if is_flag or was_constant or (feature.nonnegative and value == 0) else _SURELY_OTHER
    return max(least, offset**2 / (own.std**2 + offset**2))  # Cantelli's inequality


def _is_usual(own: Moments | Shares, sums: Array, value: float, length: int, nearer: float) -> bool:
    """Return whether the reference had such rows too, as where the last site in a file never fills a column.

    Then the rows lie `nearer` to the reference with the run than without it, by that factor.
    """
    if own.declared:
        return False
    if isinstance(own, Shares):
        count, rows, share = sums[int(value)], sums.sum(), own.shares[int(value)]
        chance = 2 * math.sqrt(share * max(0, 1 - share) * (1 / rows + 1 / own.rows))
        return bool(count / rows - share < nearer * max(chance, abs((count - length) / max(1, rows - length) - share)))
    rest = sums - length * own.sums(np.array([value]), np.zeros(1, int), 1)[0]

    def offset(part: Array, at: int) -> float:
        return math.hypot(part[at], (part[at + 1] - part[0]) / 2) / max(1, float(part[0]))

    # The reference may hold its wild values as they are, or cut off.
    return any(offset(sums, at) < nearer * offset(rest, at) for at in (1, 3))


def _shown(own: Moments | Shares, value: float) -> str:
    return own.names[int(value)] if isinstance(own, Shares) else f"{value:z,.6g}"

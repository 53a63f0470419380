"""Finding the workers whose updates stand out: over a run, they are several times as large as the typical one."""

import math
from collections.abc import Iterable, Mapping
from statistics import median

from feduq.errors import listing

_FACTOR = 2.5
_LEAST = 3  # updates in a round, for one of them to be typical

# By worker: the sum of the log of its update's size over the median's, and their number.
UpdateNorms = dict[str, list[float]]


def record_norms(totals: UpdateNorms, norms: Iterable[tuple[str, float]]) -> None:
    """Add one round's updates, each a worker and a norm, to the run's totals."""
    if len(pairs := [pair for pair in norms if pair[1] > 0]) >= _LEAST:
        typical = median(norm for _, norm in pairs)
        for worker, norm in pairs:
            sums = totals.setdefault(worker, [0.0, 0])
            sums[0] += math.log(norm / typical)
            sums[1] += 1


def find_outliers(norms: UpdateNorms) -> dict[str, float]:
    """Return the workers that stand out, each with the geometric mean of its updates' norms over the median norm."""
    factors = {worker: math.exp(total / count) for worker, (total, count) in sorted(norms.items())}
    return {worker: factor for worker, factor in factors.items() if factor > _FACTOR}


def describe_outliers(factors: Mapping[str, float]) -> str:
    """Return a sentence that names the workers that stand out, and says by how much."""
    low, high = (f"{end(factors.values()):.1f}" for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    return f"The updates of {listing(factors, 20)} stand out: they are {span} times as large as the typical one."

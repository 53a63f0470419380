"""Workers whose updates stand out: over a run, they are several times as large as the typical one."""

import math
from collections.abc import Iterable, Mapping
from statistics import median

from feduq.errors import listing

_FACTOR = 2.5
_LEAST = 3  # updates in a round, for one of them to be typical

UpdateNorms = dict[
    str, list[float]
]  # by worker: the sum of the log of its update's size over the median's, and their number


def record_norms(norms: UpdateNorms, updates: Iterable[Mapping[str, float]]) -> None:
    """`updates` holds one round's norms, for each member by worker."""
    pairs = [pair for own in updates for pair in own.items() if pair[1] > 0]
    if len(pairs) >= _LEAST:
        typical = median(size for _, size in pairs)
        for worker, size in pairs:
            sums = norms.setdefault(worker, [0.0, 0])
            sums[0] += math.log(size / typical)
            sums[1] += 1


def standing_out(norms: UpdateNorms) -> dict[str, float]:
    """With the geometric mean of the factor."""
    factors = {worker: math.exp(total / count) for worker, (total, count) in sorted(norms.items())}
    return {worker: factor for worker, factor in factors.items() if factor > _FACTOR}


def sentence(factors: Mapping[str, float]) -> str:
    low, high = (f"{end(factors.values()):.1f}" for end in (min, max))
    span = low if low == high else f"{low} to {high}"
    return f"The updates of {listing(factors, 20)} stand out: they are {span} times as large as the typical one."

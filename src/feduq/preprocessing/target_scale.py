"""Choosing the scale on which a numeric target is learnt, from its distribution."""

from dataclasses import replace

import numpy as np

from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.preprocessing.distributions import Distribution, pooled_distributions
from feduq.preprocessing.wild_values import WildValues
from feduq.statistics.moments import TargetHistogram
from feduq.tasks.regression import Regression

_LONG_TAIL = 6  # interquartile ranges beyond the median; a normal distribution has 1.9, and an exponential one 4.2
_THINNING = 1.5  # the largest target over the 99th percentile


def target_distribution(workers: Workers, task: Regression, min_rows: int) -> Distribution:
    """Return the distribution of the workers' targets."""
    means, stds = np.array([[task.target_mean], [task.target_std]])
    return pooled_distributions(lambda edges: workers.total(TargetHistogram(edges)), means, stds, min_rows)[0]


def with_sign(task: Regression, found: Distribution) -> Regression:
    """Return the task with a floor of 0 on its answers if no target is below that, and else without one."""
    return replace(task, nonnegative=bool(found.rows and found.lows[0] >= 0))


def with_scale(
    task: Regression, found: Distribution, scale: str | None, min_rows: int
) -> tuple[Regression, list[WildValues]]:
    """Return the task with a scale that no wild target can distort, and the wild targets.

    `scale` is the setting `target_scale`. If it is None, a long tail decides.
    """
    if not found.rows:
        return task, []
    tame = found.without_wild
    if found.plausible and (moments := tame.moments())[1] > 0:
        task = replace(task, target_mean=moments[0], target_std=moments[1])
    if scale == "log" and tame.lows[0] < 0:
        raise FeduqError("target_scale is log, but some targets are below 0.")
    if scale == "log" or (scale is None and has_long_tail(tame, min_rows)):
        task = replace(task, log_ceiling=float(2 * tame.highs[-1]))
    return task, WildValues.of(None, found)


def has_long_tail(found: Distribution, min_rows: int) -> bool:
    """Whether no target is below 0, and the largest lie far beyond the middle half, and not in one cluster."""
    low, median, high = map(found.quantile, (0.25, 0.5, 0.75))
    highest = found.values[found.outer_cells(min_rows)[1]]
    far = 0 < _LONG_TAIL * (high - low) < highest - median and highest > 4 * median
    thin = found.values[-1] > _THINNING * found.quantile(max(0.5, 1 - max(0.01, 10 / found.rows)))
    return bool(found.lows[0] >= 0 and far and thin)

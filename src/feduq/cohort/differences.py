"""Testing whether a site differs from all others together, by enough to matter and beyond chance."""

from functools import reduce

import numpy as np
from scipy import stats

from feduq.data.rows import Array
from feduq.federation.queries import add
from feduq.statistics.moments import MomentSums

LEAST_DIFFERENCE, LEVEL = 0.2, 0.05  # a standardised difference, and the chance of any false mark


def chance_of_counts(counts: Array, among: Array) -> Array:
    """Return the p-value of Fisher's test of each site against the rest, or 1 where the shares differ too little."""
    total, everyone = counts.sum(1, keepdims=True), among.sum(1, keepdims=True)
    own, rest = counts / among.clip(min=1), (total - counts) / (everyone - among).clip(min=1)
    large = np.abs(own - rest) > LEAST_DIFFERENCE * np.sqrt((own * (1 - own) + rest * (1 - rest)) / 2)
    draw = (everyone.clip(min=1), total, among)
    return np.where(large, 2 * np.minimum(stats.hypergeom.cdf(counts, *draw), stats.hypergeom.sf(counts - 1, *draw)), 1)


def chance_of_means(sums: list[MomentSums], min_rows: int) -> Array:
    """Return the same for the means, by Welch's test: [columns, sites]."""
    chances = np.ones((len(sums[0].count), len(sums)))
    for at, own in enumerate(sums):
        rest = reduce(add, sums[:at] + sums[at + 1 :])
        (mean, std), (other, spread) = own.mean_and_std(), rest.mean_and_std()
        n, m = own.count.numpy(), rest.count.numpy()
        large = np.abs(mean - other) > LEAST_DIFFERENCE * np.sqrt((std**2 + spread**2) / 2) + 1e-9 * np.abs(mean)
        with np.errstate(all="ignore"):
            # A few rows may be alike by chance, so a site's spread counts as at least that of the rest.
            unbiased = np.maximum(std * np.sqrt(n / (n - 1)), spread), spread * np.sqrt(m / (m - 1))
            test = stats.ttest_ind_from_stats(mean, unbiased[0], n, other, unbiased[1], m, equal_var=False)
        chances[:, at] = np.where(large & (np.minimum(n, m) >= max(2, min_rows)), test.pvalue, 1)
    return chances

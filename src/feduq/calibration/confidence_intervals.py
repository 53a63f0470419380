"""95% confidence intervals over the rows, which count as independent."""

import math

import numpy as np
import scipy

from feduq.data.rows import Array

Z = 1.959964  # standard errors on each side

Interval = list[float] | None


def normal_interval(value: float, variance: float) -> Interval:
    """Return the interval of an estimate with this variance, or None if that is not finite."""
    return [value + side * Z * math.sqrt(max(0.0, variance)) for side in (-1, 1)] if math.isfinite(variance) else None


def wilson_interval(share: float, rows: float, z: float = Z) -> list[float]:
    """Return Wilson's interval of a share of that many rows, which must be more than none."""
    reach = z * math.sqrt(max(0.0, share * (1 - share)) / rows + (z / rows) ** 2 / 4)
    return [(share + z**2 / rows / 2 + side * reach) / (1 + z**2 / rows) for side in (-1, 1)]


def auroc_and_variance(negatives: Array, positives: Array) -> tuple[float, float] | None:
    """Return the AUROC and its variance by DeLong et al. (1988), or None if either set of scores is empty.

    The variance is infinite if a set has only one score.
    """
    if not len(negatives) or not len(positives):
        return None

    def below(scores: Array, others: Array) -> Array:
        """The share of the others that each score exceeds. A tie counts half."""
        others = np.sort(others)
        return (np.searchsorted(others, scores, "left") + np.searchsorted(others, scores, "right")) / (2 * len(others))

    parts = below(positives, negatives), below(negatives, positives)
    variance = sum(part.var(ddof=1) / len(part) if len(part) > 1 else math.inf for part in parts)
    return float(parts[0].mean()), float(variance)


def auroc_interval(auroc: float, variance: float) -> Interval:
    """Return the interval of an AUROC, taken in log-odds so that it stays between 0 and 1.

    It is None where the rows show no variance, as at an AUROC of 1.
    """
    if not 0 < variance < math.inf:
        return None
    return scipy.special.expit(
        normal_interval(float(scipy.special.logit(auroc)), variance / (auroc * (1 - auroc)) ** 2)
    ).tolist()

"""Measuring how much the workers' targets differ, from one sum over the workers."""

import numpy as np

from feduq.federation.protocol import Workers
from feduq.preprocessing.schema_inference import DataSummary
from feduq.statistics.target_spread import TargetSpread


def target_skew(workers: Workers, summary: DataSummary) -> float:
    """Return the share of the targets' variance that lies between the workers, from 0 to 1.

    For classes this is Goodman and Kruskal's tau, and for a quantity the correlation ratio, both without the part that
    chance gives small workers. With ten classes, two for each worker give 0.44, and Dirichlet 0.3 about 0.2.
    """
    sums, counts = workers.total(TargetSpread(summary.schema.task)), np.array(summary.class_counts)
    variance = (
        1 - np.square(counts / counts.sum()).sum() if counts.any() else sums.moments.mean_and_std()[1].item() ** 2
    )
    return max(0.0, 1 - float(sums.within) / sums.freedom / variance) if sums.freedom and variance > 0 else 0.0

"""Choosing the rows that are held out of training for calibration."""

from dataclasses import dataclass

import numpy as np

from feduq.data.labels import group_keys
from feduq.data.rows import Array, Rows
from feduq.seeds import derive

THRESHOLD_SHARE = 2 / 3  # of the held-out rows; the others fit the temperature


@dataclass(frozen=True)
class Holdout:
    """The rule for holding rows out of training.

    Each row, or each group, is held out independently with the probability `share`, which is the same at all workers.
    """

    share: float
    seed: int
    doubt: str = ""  # why the weights may have seen those rows all the same
    top_up: bool = False  # a real site that would withhold the rows that set the thresholds holds out more, or none
    secret: bool = False  # each worker mixes a secret of its own into the seed, so nobody else knows the rows


def draw_lots(worker: str, rows: Rows, holdout: Holdout) -> Array:
    """Draw a number in [0, 1) for each row, [N]. Rows whose number is below `holdout.share` are held out.

    A group draws one number, the same at every worker. A saved model finds its held-out rows again by these numbers, so
    they use only random bits that numpy promises to keep.
    """
    if not holdout.share:
        return np.zeros(len(rows))
    if rows.groups is None:
        return np.random.PCG64(derive(holdout.seed, worker, "holdout")).random_raw(len(rows)) / 2.0**64
    keys, codes = group_keys(rows.groups)
    return np.array([derive(holdout.seed, "holdout", key) / 2.0**63 for key in keys])[codes]

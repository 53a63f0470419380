"""Weights that make up for the rows whose follow-up ended before the horizon (Graf et al. 1999).

Such a row has no label for "event by the horizon". Each other row is weighted by the inverse of its Kaplan–Meier chance
of having been followed so long. That assumes censoring which, within a site, does not depend on the inputs.
"""

import numpy as np

from feduq.data.rows import Array

OUTCOME = np.dtype([("time", float), ("event", bool), ("weight", float)])
FEWEST_ROWS = 30  # for a curve of their own. That of fewer would often end by chance, and leave just the early events.
LEAST_FOLLOWED = 0.2


def still_followed(times: Array, events: Array, at: Array) -> Array:
    """Return the Kaplan–Meier chance of not being censored before each of `at`. In a tie the event comes first."""
    ends, censored = np.unique(times[~events], return_counts=True)
    later = len(times) - np.searchsorted(np.sort(times), ends, "right")
    return np.asarray(np.append(1, np.cumprod(later / (later + censored)))[np.searchsorted(ends, at)])


def censoring_weights(known: Array, followed: Array, to_the_horizon: float) -> Array:
    """Return each row's weight, from its chance of being `followed` until its outcome was `known`.

    Where few rows were followed `to_the_horizon`, all weights shrink together. So they are bounded, and a site that
    has followed no row so long counts for nothing, since all that it knows of are events.
    """
    return np.asarray(known * min(1.0, to_the_horizon / LEAST_FOLLOWED) / followed.clip(min=1e-12))

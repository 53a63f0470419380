"""Calling and checking the user's own uncertainty scores."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.errors import FeduqError, cause

Score = Callable[[Array], Any]
BUILT_IN_SCORES = ("entropy", "variance", "mutual_information", "distance")


def own_scores(samples: Array, scores: Mapping[str, Score]) -> dict[str, Array]:
    result = {}
    for name, score in scores.items():
        try:
            values = np.asarray(score(samples.copy()), float)
        except Exception as error:
            raise FeduqError(f'The score "{name}" failed on a numpy array [S, N, K] ({cause(error)}).') from error
        if values.shape != samples.shape[1:2]:
            raise FeduqError(f'The score "{name}" must map [S, N, K] to [N], but it gave {list(values.shape)}.')
        result[name] = values
    return result


def check_scores(scores: Mapping[str, Score], classes: int) -> None:
    """Try the user's scores on made-up predictions, so that a mistake shows before training."""
    if taken := scores.keys() & set(BUILT_IN_SCORES):
        raise FeduqError(f'The score "{min(taken)}" is built in. Give yours another name.')
    own_scores(np.random.default_rng(0).dirichlet(np.ones(classes), (2, classes + 3)), scores)

"""Calling and checking the user's own uncertainty scores.

A score's first positional parameter gets the samples [S, N, K], whatever its name. A further parameter without a
default gets what its name says, if that is `logits` [S, N, K], `features` [N, D] or `predictor`.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from feduq.data.rows import Array
from feduq.errors import FeduqError, JobError, calling_user_code, warn

Score = Callable[..., Any]
BUILT_IN_SCORES = ("entropy", "variance", "mutual_information", "distance", "ood_score")
_BY_NAME = ("logits", "features", "predictor")
_HOW = "A score's first parameter gets the probabilities [S, N, K]. For others, write lambda *, logits, features: ..."


def own_scores(scores: Mapping[str, Score], samples: Array, **more: Array) -> dict[str, Array]:
    """Return each score's values for one batch, [N]. A score that wants something which `more` lacks is left out."""
    result = {}
    for name, score in scores.items():
        first, named = _parameters(score)
        if set(named) <= more.keys():
            with calling_user_code(f'The score "{name}" failed on numpy arrays for {samples.shape[1]} rows', JobError):
                values = score(*([samples.copy()] if first else []), **{key: more[key].copy() for key in named})
                result[name] = np.asarray(values, float)
            if result[name].shape != samples.shape[1:2]:
                shapes = f"[{samples.shape[1]}], one value for each row, but it gave {list(result[name].shape)}"
                raise JobError(f'The score "{name}" must give {shapes}. {_HOW}')
    return result


def with_predictor(scores: Mapping[str, Score], predictor: object) -> dict[str, Score]:
    """Return the scores, with the predictor given to those that ask for it."""
    return {
        name: partial(f, predictor=predictor) if "predictor" in _parameters(f)[1] else f for name, f in scores.items()
    }


def check_scores(scores: Mapping[str, Score], outputs: int) -> None:
    """Try the scores on made-up predictions, so that a mistake shows before training. Features cannot be made up."""
    if taken := scores.keys() & set(BUILT_IN_SCORES):
        raise FeduqError(f'The score "{min(taken)}" is built in. Give yours another name.')
    for name, score in scores.items():
        if (first := _parameters(score)[0]) in _BY_NAME:
            warn(f'The score "{name}" does not get the {first}. {_HOW}')
    samples = np.random.default_rng(0).dirichlet(np.ones(outputs), (2, outputs + 3))
    own_scores(scores, samples, logits=np.log(samples))


def _parameters(score: Score) -> tuple[str | None, list[str]]:
    """Return the name of the parameter that takes the samples, if there is one, and those that are filled by name."""
    try:
        parameters = list(inspect.signature(score).parameters.values())
    except ValueError:  # a function written in C may have no signature
        return "samples", []
    first = parameters.pop(0).name if parameters and parameters[0].kind < inspect.Parameter.KEYWORD_ONLY else None
    return first, [own.name for own in parameters if own.name in _BY_NAME and own.default is own.empty]

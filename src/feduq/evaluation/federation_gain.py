"""Measuring what a worker gains by joining: the federation's figure against that of its own model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.evaluation.learning_curves import quality
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.tasks.task import Task

_MOST_ON_COMMON_ROWS = 200  # workers; each one's model would have to answer for every test row


def quality_alone(network: Network, models: Mapping[str, State], judged: EvaluationSets) -> dict[str, float]:
    """Return the headline figure of each worker's own model on its own test rows, or on all where it has none."""
    if judged.workers:
        (rows,) = judged.tests.values()
        sets = {name: [rows.take(places)] for name, places in judged.workers.items() if name in models}
    elif len(models) <= _MOST_ON_COMMON_ROWS:
        sets = {name: [judged.tests[name]] if name in judged.tests else list(judged.tests.values()) for name in models}
    else:
        sets = {}
    figures = {name: quality(network, models[name], tests) for name, tests in sets.items()}
    return {name: value for name, value in figures.items() if np.isfinite(value)}


def add_gains(runs: Sequence[dict[str, Any]], alone: Mapping[str, float], task: Task) -> None:
    """Add to each run every worker's figure alone, and its gain over that. A gain above 0 is good, for RMSE too."""
    figure, sign = task.headline, 1 if task.higher_is_better else -1
    for run in runs:
        for name, value in alone.items():
            common = run.get("tests", {}).get(name, run)
            own = run.setdefault("workers", {}).setdefault(name, {"rows": common["rows"], figure: common[figure]})
            own |= {"alone": value, "gain": sign * (own[figure] - value)}

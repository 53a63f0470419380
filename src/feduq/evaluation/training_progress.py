"""What training brings: the quality from round to round, and what a worker gains by joining."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from feduq.data.rows import Rows
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.federation.rounds import Run
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State
from feduq.tasks.task import Task

ROWS = 1000
_POINTS = 15


class Curves:
    """Follows the first trained member of each run on a sample of the test rows. Nothing is chosen by these figures."""

    def __init__(self, network: Network, judged: EvaluationSets) -> None:
        rng, share = np.random.default_rng(0), min(1.0, ROWS / len(judged))
        self._network = network
        self._sets = [
            rows.take(np.sort(rng.permutation(len(rows))[: max(1, round(share * len(rows)))]))
            for rows in judged.tests.values()
        ]

    def watch(self, run: Run, remaining: int) -> None:
        """Add a point to the run's curve, after the first round and at even intervals up to the last."""
        done = len(run.losses)
        if done == 1 or remaining % -(-(done + remaining) // _POINTS) == 0:
            first = run.members[min(run.updated or run.members)]
            run.curve[done] = quality(self._network, first, self._sets)


def quality(network: Network, state: State, sets: Sequence[Rows]) -> float:
    """Return the task's headline figure, such as accuracy, for one state of the network on those sets."""
    task, sampler = network.schema.task, Sampler(network, Posterior(state[None]))
    samples = torch.cat([network.link(sampler(x)) for rows in sets for x in sampler.batches(rows.x)], 1)
    return task.quality_of(task.predict(samples.numpy()), np.concatenate([task.truth(rows.labels) for rows in sets]))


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
            own |= {} if own[figure] is None else {"alone": value, "gain": sign * (own[figure] - value)}

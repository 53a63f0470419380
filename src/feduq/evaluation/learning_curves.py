"""Learning curves: the quality on the test rows from round to round."""

from collections.abc import Sequence

import numpy as np
import torch

from feduq.data.rows import Rows
from feduq.evaluation.evaluation_sets import EvaluationSets
from feduq.federation.rounds import Run
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State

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

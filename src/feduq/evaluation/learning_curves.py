"""Test quality in the course of training."""

from collections.abc import Sequence

import numpy as np
import torch

from feduq.data.rows import Rows
from feduq.evaluation.datasets import EvaluationSets
from feduq.federation.rounds import Run
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler
from feduq.models.weight_layout import State

ROWS = 1000
_POINTS = 15


class Curves:
    """Follows the first member of each run. It only looks: nothing is chosen by these figures."""

    def __init__(self, network: Network, evaluation_sets: EvaluationSets) -> None:
        rng, share = np.random.default_rng(0), min(1.0, ROWS / len(evaluation_sets))
        self._network = network
        self._sets = [
            rows.take(np.sort(rng.permutation(len(rows))[: max(1, round(share * len(rows)))]))
            for rows in evaluation_sets.tests.values()
        ]

    def watch(self, run: Run, remaining: int) -> None:
        done = len(run.losses)
        if done == 1 or remaining % -(-(done + remaining) // _POINTS) == 0:
            first = run.members[min(run.members)]
            run.curve[done] = quality(self._network, first, self._sets)


def quality(network: Network, state: State, sets: Sequence[Rows]) -> float:
    """One network's accuracy, or in regression its RMSE."""
    schema, sampler = network.schema, Sampler(network, Posterior(state[None]))
    outputs = torch.cat([sampler(x)[0].cpu() for rows in sets for x in sampler.batches(rows.x)])
    y = torch.cat([schema.targets(rows.labels) for rows in sets])
    if schema.regression:
        return float((outputs[:, 0] - y).square().mean().sqrt()) * schema.target_std
    return float((outputs.argmax(1) == y).double().mean())

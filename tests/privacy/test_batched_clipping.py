"""The batched engine's private steps, held to those of the loop engine."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import PLAIN_SGD, coordinator, fixed, sites
from torch import nn

from feduq.federation.protocol import Assignment, Noise
from feduq.worker import batched_dp_sgd, dp_sgd
from feduq.worker.engine import WorkItem


class Varied(nn.Module):
    """With a residual connection, a frozen weight, a layer without a bias, and one that never runs."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 5), nn.Linear(5, 5)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(5, 3, bias=False)
        self.second.weight.requires_grad_(False)

    def forward(self, x):
        x = self.first(x).relu()
        return self.head(x + self.second(x).tanh())


@pytest.fixture(scope="module")
def job():
    made = coordinator(fixed(Varied), sites(20, 20), clip=0.5, lr=0.5, calibration_share=0)
    prepared = made.workers._prepared_for(made.setup)
    prepared.encoded._take.func.__self__[:2, 0] = torch.tensor([torch.nan, 1e38])
    prepared.encoded.relabel(np.array([2]), torch.tensor([-1]))  # a label that is no class
    return made, prepared


@settings(max_examples=25)
@given(st.lists(st.lists(st.lists(st.integers(0, 39), max_size=6), min_size=2, max_size=2), min_size=1, max_size=3))
def test_any_samples_give_the_weights_of_the_loop(job, samples):
    """Steps may be empty, and rows may be NaN, huge or without a class. A constant stands in for the noise."""
    made, prepared = job
    plan, start = replace(made.plan, noise=Noise(0.1, 0.3, 2)), made.starts([0])[0]
    items = [
        WorkItem(Assignment(str(at), 0, 0), start, None, np.array(a + b, int), np.array([len(a), len(b)]), 0, 2.5 + at)
        for at, (a, b) in enumerate(samples)
    ]

    def weights(engine):
        results = list(made.workers._run(items, replace(plan, engine=engine), prepared))
        assert not any(result.loss.any() for result in results)
        return {item.assignment: own.state.floats[at] for own in results for at, item in enumerate(own.items)}

    with pytest.MonkeyPatch.context() as patch:
        for module in (dp_sgd, batched_dp_sgd):
            patch.setattr(module, "add_secret_noise", torch.Tensor.add_)
        torch.testing.assert_close(weights("batched"), weights("loop"))


def test_workers_in_one_chunk_get_noise_of_their_own():
    made = coordinator("linear", [(np.ones((4, 2000), "f"), np.arange(4) % 2)] * 2, clip=2.0, lr=1.0, **PLAIN_SGD)
    plan, start, none = replace(made.plan, noise=Noise(0.1, 1.5, 1)), made.starts([0])[0], np.zeros(1, int)
    items = [WorkItem(Assignment(str(rows), 0, 0), start, None, none[:0], none, 0, rows) for rows in (3, 1)]
    (result,) = made.workers._run(items, plan, made.workers._prepared_for(made.setup))
    moves = result.state.floats - start.floats
    assert moves.std(1).tolist() == pytest.approx([1, 3], rel=0.08)
    assert abs(moves.corrcoef()[0, 1]) < 0.1

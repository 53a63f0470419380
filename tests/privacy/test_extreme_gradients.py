"""Clipping holds for any weights, on every path, and noise leaves an embedding's padding alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from samples import PLAIN_SGD, coordinator, sites
from torch import nn

import feduq
from feduq.models.fixed_dropout import DropoutStreams
from feduq.models.weight_layout import State
from feduq.worker.batched_dp_sgd import ClippedSums
from feduq.worker.batched_optimizer import in_memory_order
from feduq.worker.layer_gradients import LayerGradients
from feduq.worker.per_sample_gradients import PerSampleGradients
from feduq.worker.row_gradients import RowGradients, clipped_sum
from feduq.worker.step_batches import Batch

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def two_layers():
    return nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 3))


def on_the_loop(way):
    def path(network):
        gradients = way(network)

        def run(floats, x, pull, clip):
            network.layout.write(gradients.module, replace(network.sample_state, floats=floats))
            return clipped_sum(gradients((gradients.module(x) * pull).sum(1)), clip)

        return run

    return path


def side_by_side(network):
    sums = ClippedSums(network)

    def run(floats, x, pull, clip):
        state = network.layout.views(State.stack([replace(network.sample_state, floats=floats)]))
        batch, tensors = Batch(1, x, torch.ones(len(x)), torch.ones(len(x)), None), map(in_memory_order, state.values())
        _, parts = sums(DropoutStreams([0]), [*tensors], batch, lambda outputs, _: (outputs * pull).sum(1), clip)
        return torch.cat([(own.mT if own.ndim == 3 else own).flatten() for own in parts])

    return run


@pytest.fixture(scope="module", params=[on_the_loop(LayerGradients), on_the_loop(PerSampleGradients), side_by_side])
def path(request):
    """A function from weights, rows, the gradients of their outputs and the clip to the clipped sum."""
    return request.param(coordinator(two_layers, sites(9), clip=1).network)


def case(powers):
    """Return the weights, one row, the gradient of its outputs, and the row's whole gradient in float64."""
    values = (torch.linspace(0.5, 1, size, dtype=torch.float64) for size in (8, 2, 6, 3, 4, 3))
    *weights, x, pull = ((own * 10.0**power).float() for own, power in zip(values, powers, strict=True))
    first, bias, second, _ = (own.double() for own in weights)
    hidden, back = first.view(2, 4) @ x.double() + bias, pull.double() @ second.view(3, 2)
    parts = back.outer(x.double()), back, pull.double().outer(hidden), pull.double()
    return torch.cat(weights), x[None], pull[None], torch.cat([own.flatten() for own in parts])


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.integers(-46, 39), min_size=6, max_size=6), st.sampled_from([1e-6, 1, 1e6]), st.booleans())
@example([-46, 19, -46, 0, 0, -23], 1e-6, False)  # the square of one factor is 0, and the other factor is 1e19
@example([-46, 19, -46, 0, 0, -20], 1e-6, True)  # the square is a denormal, which is flushed
def test_no_weights_let_a_row_add_more_than_the_clip(path, powers, clip, flush):
    floats, x, pull, _ = case(powers)
    torch.set_flush_denormal(flush)
    try:
        alone = path(floats, x, pull, clip).double()
        # A row that is not finite must not spoil the others' sum either.
        beside = path(floats, torch.cat([x, x * torch.nan, x]), pull.expand(3, -1), clip).double()
    finally:
        torch.set_flush_denormal(False)
    assert alone.norm() <= 1.00001 * clip
    assert beside.norm() <= 2.00002 * clip


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.integers(-5, 5), min_size=6, max_size=6), st.sampled_from([1e-6, 1, 1e6]))
def test_within_the_range_of_float32_a_row_is_clipped_as_in_float64(path, powers, clip):
    floats, x, pull, gradient = case(powers)
    wanted = gradient * min(1, clip / gradient.norm())
    assert (path(floats, x, pull, clip) - wanted).norm() <= 1e-5 * wanted.norm()


def test_a_lone_huge_gradient_is_not_scaled_by_a_denormal():
    for value in np.linspace(1e38, 3e38, 20):
        assert clipped_sum([RowGradients(torch.tensor([[value]], dtype=torch.float32))], 1e-6) <= 1.00001e-6


@pytest.mark.parametrize("value", [0.1, 0.3, 0.77, 1.01, 1.7])
def test_the_norm_of_a_large_layer_loses_no_terms(value):
    gradients = RowGradients(torch.full((2**21, 2), value).T)
    assert clipped_sum([gradients], 1).double().norm() == pytest.approx(2, rel=1e-3)


def test_an_embeddings_padding_gets_no_noise():
    def model():
        return nn.Sequential(nn.Embedding(5, 3, padding_idx=2), nn.Flatten(), nn.Linear(12, 2))

    data = [(np.random.default_rng(0).integers(4, size=(40, 4)), np.arange(40) % 2)]
    start = model().state_dict()
    trained = feduq.fit(model, data, epsilon=3, rounds=2, start_from=start, **PLAIN_SGD).state_dicts()[0]["0.weight"]
    assert not trained[2].any()
    assert (trained[4] != start["0.weight"][4]).all()  # no row has this token, so only noise moves it

"""Wrappers and options of ordinary torch modules."""

import numpy as np
import pytest
import torch
from samples import assert_same_weights, blobs, fixed, net, sites
from torch import nn

import feduq

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning", "ignore::DeprecationWarning")
DATA, X = sites(60, 80), blobs(9, seed=5)[0]


def plain():
    return fixed(lambda: net(0.0))()


def one_layer_compiled():
    module = plain()
    module[3] = torch.compile(module[3], backend="eager")
    return module


WRAPPED = {
    "compiled": lambda: torch.compile(plain(), backend="eager"),
    "one layer compiled": one_layer_compiled,
    "parallel": lambda: nn.DataParallel(plain()),
    "scripted": lambda: torch.jit.script(plain()),
    "traced": lambda: torch.jit.trace(plain(), torch.zeros(3, 4)),
}


@pytest.mark.parametrize("name", WRAPPED)
def test_a_wrapped_module_trains_as_the_plain_one_and_opens_without_its_wrapper(name, tmp_path):
    wrapped, expected = (
        feduq.fit(model, DATA, rounds=2, method="swag", swag_steps=3) for model in (WRAPPED[name], plain)
    )
    np.testing.assert_allclose(wrapped.sample(X), expected.sample(X), atol=1e-5)
    WRAPPED[name]().load_state_dict(wrapped.state_dicts()[0])
    wrapped.save(tmp_path / "model")
    opened = feduq.load(tmp_path / "model", plain).predict(X)
    np.testing.assert_allclose(opened.scores["distance"], wrapped.predict(X).scores["distance"], rtol=1e-4)
    again = feduq.fit(plain, DATA, start_from=wrapped.state_dicts()[0], rounds=0)
    assert_same_weights(again.state_dicts()[0], expected.state_dicts()[0])


@pytest.mark.parametrize("engine", ["auto", "loop"])
@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients_train_as_dense_ones(layer, engine):
    tokens = np.random.default_rng(0).integers(0, 10, (90, 1))

    def weights(sparse):
        model = fixed(lambda: nn.Sequential(layer(10, 4, sparse=sparse), nn.Flatten(), nn.Linear(4, 2)))
        return feduq.fit(model, (tokens, tokens[:, 0] % 2), workers=2, rounds=3, engine=engine).state_dicts()[0]

    assert_same_weights(weights(True), weights(False))


def test_batch_norm_without_running_statistics_gets_a_warning():
    with pytest.warns(feduq.FeduqWarning, match="depends on the rows beside it"):
        feduq.fit(lambda: nn.Sequential(nn.BatchNorm1d(4, track_running_stats=False), nn.Linear(4, 3)), DATA, rounds=1)

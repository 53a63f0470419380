import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import assert_same_weights, blobs, net, normed, sites
from torch import nn

import feduq
from feduq.worker.local_workers import LocalWorkers

DATA, X = sites(20, 30), blobs(12, seed=5)[0]


class Functional(nn.Linear):
    def forward(self, x):
        return super().forward(F.dropout(x, 0.5, self.training))


class RowsSecond(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.drop, self.head = nn.GRU(1, 8), nn.Dropout(0.5), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.drop(self.gru(x.T.unsqueeze(2))[0]).mean(0))


def around(layer):
    return lambda: nn.Sequential(nn.Linear(4, 32), nn.Unflatten(1, (8, 2, 2)), layer, nn.Flatten(), nn.Linear(32, 3))


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + self.training * torch.randn_like(x))


MODELS = [
    normed,
    lambda: nn.Sequential(Noisy(4, 8), nn.Dropout(), nn.Linear(8, 3)),
    lambda: Functional(4, 3),
    RowsSecond,
    around(nn.Dropout2d()),
    around(nn.AlphaDropout()),
]


@pytest.mark.parametrize("model", MODELS)
def test_samples_differ_and_a_row_does_not_depend_on_its_company(model):
    predictor = feduq.fit(model, DATA, method="mc-dropout", rounds=1)
    samples = predictor.sample(X)
    assert samples.shape == (10, 12, 3)
    assert samples.std(0).mean() > 0.01
    np.testing.assert_allclose(predictor.sample(X[7:8]), samples[:, 7:8], atol=1e-6)
    np.testing.assert_allclose(predictor.sample(X[::-1]), samples[:, ::-1], atol=1e-6)


def test_masks_keep_the_mean():
    start = {"weight": torch.eye(3, 4), "bias": torch.zeros(3)}
    predictor = feduq.fit(lambda: Functional(4, 3), DATA, method="mc-dropout", rounds=0, start_from=start, samples=400)
    p = predictor.sample(np.float32([[1, 0, 0, 0]]))[:, 0]
    logit = np.log(p[:, 0] / p[:, 1])
    assert set(logit.round(5)) == {0, 2}
    assert logit.mean() == pytest.approx(1, abs=0.15)


def test_predicting_changes_nothing_and_twice_gives_the_same():
    predictor = feduq.fit(normed, DATA, method="mc-dropout", rounds=1)
    weights, first = predictor.state_dicts()[0], predictor.sample(X)
    predictor.predict(100 * X)
    assert (predictor.sample(X) == first).all()
    assert_same_weights(predictor.state_dicts()[0], weights, rtol=0, atol=0)
    assert not any(layer.training for layer in predictor._model.network.module.modules())


@pytest.mark.parametrize("model", ["linear", lambda: net(dropout=0), lambda: Noisy(4, 3)])
def test_a_model_without_dropout_is_refused_before_training(monkeypatch, model):
    monkeypatch.delattr(LocalWorkers, "train")
    with pytest.raises(feduq.FeduqError, match="no dropout"):
        feduq.compare(model, DATA, methods=["global", "mc-dropout"])


def test_it_is_skipped_with_the_reason_if_it_was_not_asked_for():
    with pytest.warns(feduq.FeduqWarning, match="mc-dropout is skipped: the model has no dropout"):
        methods = {run["method"] for run in feduq.compare("linear", DATA, rounds=1).runs}
    assert "swag" in methods
    assert "mc-dropout" not in methods

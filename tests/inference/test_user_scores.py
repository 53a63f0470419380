import numpy as np
import pytest
import torch
from samples import blobs, net, patients, sites
from scipy.special import logsumexp
from sklearn.metrics import roc_auc_score

import feduq
from feduq.worker.local_workers import LocalWorkers

DATA, TEST = sites(60, 90, spread=2), blobs(50, seed=8, spread=2)
X = TEST[0]


def modules(predictor):
    for weights in predictor.state_dicts():
        (module := net().eval()).load_state_dict(weights)
        yield module


@pytest.mark.parametrize("method", ["global-ensemble", "mc-dropout", "swag", "laplace"])
def test_features_are_the_input_of_the_first_members_last_layer(method, monkeypatch):
    predictor = feduq.fit(net, DATA, method=method, rounds=2)
    monkeypatch.setattr("feduq.models.posterior._VALUES", 600)  # several batches
    np.testing.assert_allclose(
        predictor.features(X), next(modules(predictor))[:-1](torch.tensor(X)).detach(), atol=1e-6
    )
    assert predictor.features(X[:0]).shape == (0, 8)


def test_features_of_a_table():
    assert feduq.fit("mlp", patients(80), target="outcome", hidden=[9, 7], rounds=1).features(patients(5)).shape == (
        5,
        7,
    )


def test_a_score_gets_what_its_parameters_name():
    scores = {
        "energy": lambda *, logits: -logsumexp(logits, 2).mean(0),
        "mixed": lambda p, features: p.mean(0)[:, 0] * features.sum(1),
        "closure": lambda p, features=2: features * p[0, :, 0],  # a default stays the user's own
        "reference": lambda *, features, predictor: np.abs(features - predictor.features(X[:1])).sum(1),
    }
    predictor = feduq.fit(net, DATA, method="global-ensemble", rounds=2, scores=scores)
    got, samples, features = predictor.predict(X).scores, predictor.sample(X), predictor.features(X)
    logits = torch.stack([module(torch.tensor(X)) for module in modules(predictor)]).detach()
    np.testing.assert_allclose(got["energy"], -logits.logsumexp(2).mean(0), atol=1e-5)
    np.testing.assert_allclose(got["mixed"], samples.mean(0)[:, 0] * features.sum(1), atol=1e-5)
    np.testing.assert_allclose(got["closure"], 2 * samples[0, :, 0])
    np.testing.assert_allclose(got["reference"], np.abs(features - features[:1]).sum(1), atol=1e-5)


def test_a_score_on_features_joins_a_comparison_where_a_method_has_them():
    scores, uniform = {"norm": lambda *, features: np.abs(features).sum(1)}, lambda x: np.full((1, len(x), 3), 1 / 3)
    ours, theirs = feduq.compare(
        net, DATA, TEST, 3 * X, methods="global", rounds=2, scores=scores, others={"u": uniform}
    ).runs
    values = np.abs(feduq.fit(net, DATA, rounds=2, method="global").features(np.concatenate([X, 3 * X]))).sum(1)
    assert ours["ood"]["ood"]["norm"]["auroc"] == pytest.approx(roc_auc_score(np.arange(100) >= 50, values))
    assert list(theirs["errors"]) == ["entropy"]


def test_a_first_parameter_named_logits_still_gets_the_probabilities_and_a_warning():
    with pytest.warns(feduq.FeduqWarning, match="does not get the logits"):
        predictor = feduq.fit(net, DATA, rounds=1, scores={"sum": lambda logits: logits[0].sum(1)})
    np.testing.assert_allclose(predictor.predict(X).scores["sum"], 1)


def test_a_score_of_the_wrong_shape_is_refused_before_training(monkeypatch):
    monkeypatch.delattr(LocalWorkers, "train")
    with pytest.raises(feduq.FeduqError, match=r'"energy" must give .* one value for each row'):
        feduq.fit(net, DATA, scores={"energy": lambda *, logits: logsumexp(logits, 2)})

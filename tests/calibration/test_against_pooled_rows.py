"""What the workers' sums give, against the same computation on all their rows in one place."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from samples import blobs, coordinator, fixed, net, sites
from scipy.optimize import minimize, minimize_scalar
from scipy.special import log_softmax, logit
from sklearn.covariance import shrunk_covariance
from torch import nn

import feduq
from feduq.data import holdout
from feduq.data.holdout import SCALING, THRESHOLDS, TRAINING
from feduq.data.row_keys import row_keys
from feduq.methods.registry import METHODS
from feduq.models.posterior import Posterior
from feduq.statistics.second_moments import Curvature

DATA = sites(150, 400, 60, spread=2)
X, Y = map(np.concatenate, zip(*DATA, strict=True))
SETTINGS = {"rounds": 4, "calibration_share": 0.5}


@pytest.fixture(scope="module")
def rows():
    """The places in X of the rows that train, fit the temperature and set the thresholds."""
    federation = coordinator(net, DATA, **SETTINGS)
    pool = federation.workers._prepared.encoded
    return [pool.places(None, use) for use in (TRAINING, SCALING, THRESHOLDS)]


def test_the_three_parts_are_disjoint_and_of_the_right_size(rows):
    assert sorted(np.concatenate(rows)) == list(range(610))
    assert [len(part) / 610 for part in rows] == pytest.approx([1 / 2, 1 / 6, 1 / 3], abs=0.05)


def test_held_out_rows_do_not_train(rows, monkeypatch):
    original = {len(x): x for x, _ in DATA}  # a changed row would draw another lot
    monkeypatch.setattr(holdout, "row_keys", lambda own, columns: row_keys(replace(own, x=original[len(own)]), columns))
    changed = X.copy()
    changed[np.concatenate(rows[1:])] += 5
    other = [(x, y) for x, (_, y) in zip(np.split(changed, [150, 550]), DATA, strict=True)]
    a, b = (feduq.fit(net, data, **SETTINGS).state_dicts()[0] for data in (DATA, other))
    assert torch.equal(a["0.weight"], b["0.weight"])


@pytest.mark.parametrize("method", [name for name, spec in METHODS.items() if not spec.cross])
def test_risks_and_sets_equal_those_of_the_pooled_rows(rows, method):
    predictor = feduq.fit(net, DATA, method=method, **SETTINGS)
    logs, (_, first, second) = np.log(predictor.sample(X).mean(0)), rows
    held = np.concatenate([first, second])
    shares = np.log((np.bincount(Y[held]) + 0.5) / (np.bincount(Y) * len(held) / len(Y) + 0.5))

    def loss(own, slope, bias=0.0, offset=0.0):
        prior = 2 * np.log1p(4 * (slope - 1) ** 2) + np.square(bias).sum()
        return prior - log_softmax(slope * logs + bias + offset, 1)[own, Y[own]].sum()

    slope, *bias = minimize(lambda point: loss(held, point[0], point[1:], shares), [1, 0, 0, 0]).x
    p = predictor.predict(X)
    np.testing.assert_allclose(p.probabilities, np.exp(log_softmax(slope * logs + bias, 1)), atol=0.015)
    of_scores = 1 / predictor._model.calibrated.calibration.scaling.temperature
    assert of_scores == pytest.approx(minimize_scalar(lambda own: loss(first, own), bounds=(0.05, 20)).x, rel=0.04)
    doubts = 1 - np.exp(log_softmax(of_scores * logs, 1))
    for label in range(3):
        scores = np.sort(doubts[second[Y[second] == label], label])
        exact = doubts[:, label] <= (threshold := scores[-(-9 * (len(scores) + 1) // 10) - 1])
        assert (p.sets[:, label] >= exact).all()
        beyond = logit(doubts[p.sets[:, label] != exact, label]) - logit(threshold)
        assert (beyond < 0.002 * np.hypot(1, logit(threshold))).all()  # the width of the threshold's bin
    scores = np.sort(p.scores["ood_score"][second])
    strange = p.scores["ood_score"] > scores[-(-95 * (len(second) + 1) // 100) - 1]
    assert ((p.status == "unfamiliar") <= strange).all()
    assert ((p.status == "unfamiliar") != strange).mean() < 0.01


def test_the_distance_is_mahalanobis_on_normalised_features(rows):
    predictor, model, train = feduq.fit(net, DATA, **SETTINGS), net().eval(), rows[0]
    model.load_state_dict(predictor.state_dicts()[0])
    features = nn.functional.normalize(model[:-1](torch.tensor(X)).double()).detach().numpy()
    means = np.array([features[train][Y[train] == label].mean(0) for label in range(3)])
    centred = features[train] - means[Y[train]]
    precision = np.linalg.inv(shrunk_covariance(centred.T @ centred / len(train), 8 / (8 + len(train))))
    expected = [min(np.sqrt((row - mean) @ precision @ (row - mean)) for mean in means) for row in features]
    np.testing.assert_allclose(predictor.predict(X).scores["distance"], expected, rtol=1e-4)


def test_laplace_factors_equal_the_pooled_ones():
    federation, model = coordinator(fixed(net), DATA), fixed(net)().eval()
    factors, _ = federation.total(Curvature(Posterior(federation.starts([0])[0][None])))
    features = model[:-1](torch.tensor(X)).detach()
    with_bias = torch.cat([features, torch.ones(len(X), 1)], 1).double()
    loss = lambda logits: nn.functional.cross_entropy(logits, torch.tensor(0))  # noqa: E731
    hessians = [torch.autograd.functional.hessian(loss, logits) for logits in model[-1](features).double()]
    torch.testing.assert_close(factors.inputs, with_bias.T @ with_bias, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(factors.outputs, sum(hessians), rtol=1e-5, atol=1e-5)


def test_laplace_draws_have_the_covariance_of_the_kronecker_precision():
    x, y = blobs(60, spread=2)
    predictor = feduq.fit(
        lambda: nn.Linear(4, 3, bias=False), [(x, y)], method="laplace", samples=1000, calibration_share=0
    )
    weight = predictor.state_dicts()[0]["weight"].double()
    p, inputs = (torch.tensor(x).double() @ weight.T).softmax(1), torch.tensor(x).double()
    curvature = torch.kron(torch.diag(p.sum(0)) - p.T @ p, inputs.T @ inputs) / 60

    def minus_evidence(prior):
        return float(prior * weight.square().sum() + (curvature / prior + torch.eye(12)).logdet())

    precision = curvature + minimize_scalar(minus_evidence, bounds=(1e-3, 100)).x * torch.eye(12)
    white = (predictor._model.posterior.draws.floats.double() - weight.flatten()) @ torch.linalg.cholesky(precision)
    torch.testing.assert_close(white.T @ white / 1000, torch.eye(12).double(), atol=0.2, rtol=0)
    logits = inputs @ predictor._model.posterior.draws.floats[5].view(3, 4).double().T
    np.testing.assert_allclose(predictor.sample(x)[5], logits.softmax(1), atol=1e-5)


def test_swag_rounds_draws_have_the_covariance_of_the_averaged_models():
    make = fixed(lambda: nn.Linear(4, 3, bias=False))
    common = {"batch_size": 999, "lr": 0.3, "lr_schedule": "constant", "calibration_share": 0}
    models = torch.stack(
        [feduq.fit(make, DATA, rounds=r, **common).state_dicts()[0]["weight"].flatten() for r in (2, 3, 4, 5)]
    )
    posterior = feduq.fit(
        make, DATA, method="swag-rounds", rounds=1, swag_rounds=4, swag_lr=0.3, samples=1000, **common
    )._model.posterior
    deviations = models - models.cumsum(0) / torch.arange(1, 5)[:, None]
    expected = (torch.diag(models.var(0, correction=0)) + deviations.T @ deviations / 3) / 2
    torch.testing.assert_close(posterior.members.floats[0], models.mean(0))
    assert (posterior.draws.floats.T.cov() - expected).norm() < 0.12 * expected.norm()

"""`one-round` against scikit-learn on the pooled rows, and the relative distance against its definition."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import blobs, net
from sklearn.covariance import shrunk_covariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge
from torch import nn

import feduq
from feduq.calibration.mahalanobis import fit_distance

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
PLAIN = {"method": "one-round", "calibration_share": 0}


class Shrunk:
    def fit(self, x):
        self.covariance_ = shrunk_covariance(np.cov(x.T, bias=True), (4 / (4 + 200)) ** 2)


@settings(max_examples=6)
@given(st.sampled_from(["iid", "dirichlet:0.1", "classes:1"]), st.integers(3, 20))
def test_it_is_linear_discriminant_analysis_of_the_pooled_rows(partition, workers):
    x, y = blobs(200, spread=2.0)
    y[y == 2] = np.where(np.arange((y == 2).sum()) % 2, 2, 0)
    predictor = feduq.fit(lambda: nn.Linear(4, 3), (x, y), workers=workers, partition=partition, **PLAIN)
    expected = LinearDiscriminantAnalysis("lsqr", covariance_estimator=Shrunk()).fit(x.astype(float), y)
    np.testing.assert_allclose(predictor.predict(x).probabilities, expected.predict_proba(x), atol=1e-5)


def test_in_regression_it_is_ridge_with_the_spread_of_its_errors():
    x = blobs(200)[0]
    y = x @ [1.0, -2, 0, 3] + np.random.default_rng(1).normal(size=200)
    p = feduq.fit(lambda: nn.Linear(4, 2), (x, y), workers=5, **PLAIN).predict(x)
    expected = Ridge(4 * x.var(0).mean()).fit(x, y).predict(x)
    np.testing.assert_allclose(p.mean, expected, atol=1e-3)
    np.testing.assert_allclose(p.std, np.std(y - expected), rtol=1e-3)


def test_a_comparison_has_it_unasked_only_where_the_features_are_fixed():
    def methods(model):
        return [run["method"] for run in feduq.compare(model, blobs(90), workers=2, rounds=1, samples=2).runs]

    assert "one-round" in methods("linear")
    assert "one-round" not in methods(net)
    with pytest.warns(feduq.FeduqWarning, match="others stay random"):
        feduq.fit(net, blobs(90), **PLAIN)
    assert feduq.fit("auto", blobs(90), **PLAIN).config["model"] == "linear"


def test_the_relative_distance_takes_off_the_distance_under_one_gaussian():
    x, y = (torch.from_numpy(own) for own in blobs(20_000, classes=20, features=20))
    x = x.double()
    sums = torch.zeros(20, 20).double().index_add_(0, y, x)
    means = sums / 1000

    def squared(offsets, rows):
        covariance = torch.from_numpy(shrunk_covariance(rows.T.cov(correction=0).numpy(), 1e-3))
        return (offsets @ covariance.inverse() * offsets).sum(-1)

    new = 2 * x[:9]
    expected = squared(new[:, None] - means, x - means[y]).amin(1) - squared(new - x.mean(0), x)
    got = fit_distance(y.bincount(), sums, x.T @ x, 0, relative=True)(new)
    np.testing.assert_allclose(20 * got.log(), expected, rtol=1e-5)  # the whitening is in float32

import numpy as np
import pytest
import torch
from sklearn.datasets import make_circles

import feduq
from feduq.models.fourier_features import FourierFeatures


def test_the_features_products_are_a_mixture_of_gaussian_kernels():
    x = torch.randn(6, 3, generator=torch.Generator().manual_seed(0))
    features, scales = FourierFeatures(3, 16_000)(x) / 4, np.geomspace(0.25, 2, 200) * 3**0.5
    expected = np.exp(-(torch.cdist(x, x).numpy()[..., None] ** 2) / (2 * scales**2)).mean(2)
    np.testing.assert_allclose(features @ features.T, expected, atol=0.04)


def test_it_parts_two_circles_where_a_line_cannot_and_sends_only_its_head():
    train, test = (make_circles(600, noise=0.08, factor=0.5, random_state=seed) for seed in (0, 1))
    kernel, linear = (
        feduq.evaluate(feduq.fit(model, train, workers=3, rounds=9, method="global"), test)
        for model in ("kernel", "linear")
    )
    assert kernel["accuracy"] > 0.95
    assert linear["accuracy"] == pytest.approx(0.5, abs=0.2)
    assert kernel["bytes_down"] == kernel["bytes_up"] == 9 * 3 * 4 * (2 * 1024 + 2)

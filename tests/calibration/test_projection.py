"""The distance on wide features and on categories of many levels, against its definition."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from samples import blobs
from sklearn.covariance import shrunk_covariance
from torch import nn

import feduq
from feduq.calibration.mahalanobis import Distance
from feduq.calibration.projection import Projection
from feduq.inference.predictor import unwrap

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
PLAIN = {"workers": 3, "rounds": 1, "calibration_share": 0}
RNG = np.random.default_rng(0)
CODES = np.concatenate([np.arange(1200) % 600, np.zeros(200, int), np.arange(100) % 2 + 1])
TABLE = pd.DataFrame({"code": [f"c{code}" for code in CODES], "kind": RNG.choice(["u", "v"], 1500)})
TABLE = TABLE.assign(dose=RNG.normal(size=1500), y=np.arange(1500) % 7 > 2)


def wide():
    return nn.Sequential(nn.Linear(4, 500), nn.ReLU(), nn.Linear(500, 3))


def squared_distances(vectors, y):
    """From each class's mean, [N, classes]."""
    means = np.array([vectors[y == label].mean(0) for label in np.unique(y)])
    centred, width = vectors - means[y], vectors.shape[1]
    precision = np.linalg.inv(shrunk_covariance(centred.T @ centred / len(y), max(1e-3, width / (width + len(y)))))
    return np.column_stack([((vectors - mean) @ precision * (vectors - mean)).sum(1) for mean in means])


def normalised(predictor, x):
    features = predictor.features(x).astype(float)
    return features / np.linalg.norm(features, axis=1, keepdims=True).clip(min=1e-30)


@cache
def with_many_levels(share):
    settings = PLAIN | {"calibration_share": share, "min_rows": 1, "categorical": "code", "numbers": "standard"}
    return feduq.fit("mlp", TABLE, target="y", hidden="8", **settings)


@pytest.mark.parametrize("secure", [False, True])
def test_wide_features_are_folded(secure):
    x, y = blobs(200)
    predictor = feduq.fit(wide, (x, y), secure=secure, min_rows=1, **PLAIN)
    vectors = normalised(predictor, x)
    vectors[:, :180] += vectors[:, 320:]
    expected = squared_distances(vectors[:, :320], y).min(1) ** 0.5
    np.testing.assert_allclose(predictor.predict(x).scores["distance"], expected, rtol=1e-4)


def test_one_triangle_goes_up_in_float64_and_one_comes_down_in_float32():
    x, y = blobs(300)
    run = feduq.evaluate(feduq.fit(wide, (x, y), workers=3, rounds=1, calibration_share=0.3), (x, y))
    triangle, weights, means = 320 * 321 // 2, 4 * 4003, 8 * 3 * 320
    # It comes down for the score's scales, on held-out and on training rows, for the thresholds, and for a last check.
    each = 8 * triangle + 4 * 4 * triangle + 6 * weights + 5 * means
    assert 3 * each < run["calibration_bytes"] < 3 * each * 1.05


def test_a_checkpoint_of_an_older_format_keeps_the_features_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("feduq.checkpoints.migrations.FORMAT", 1)
    x, y = blobs(200)
    predictor = feduq.fit(wide, (x, y), resume=tmp_path / "c", min_rows=1, **PLAIN)
    expected = squared_distances(normalised(predictor, x), y).min(1) ** 0.5
    np.testing.assert_allclose(predictor.predict(x).scores["distance"], expected, rtol=1e-4)


def test_a_large_model_and_a_backbone_keep_their_features_and_only_the_widest_categories_are_counted():
    assert Projection.choose(0, [], 500_000, False).width == 1000
    assert Projection.choose(0, [], 10, True).width == 2048
    assert Projection.choose(512, [(0, 512)], 10, False).counted == ()
    assert Projection.choose(1500, [(0, 300), (300, 800), (800, 1500)], 10, False).counted == ((300, 800), (800, 1500))
    assert Projection.choose(900, [(890, 900)], 10, False).counted == ()


def test_a_category_of_many_levels_adds_the_log_of_how_rare_its_level_is(tmp_path):
    predictor, y = with_many_levels(0), TABLE["y"].to_numpy(int)
    dose = (TABLE["dose"] - TABLE["dose"].mean()) / TABLE["dose"].std(ddof=0)
    inputs, counts = np.column_stack([dose, pd.get_dummies(TABLE["kind"])]).astype(float), np.bincount(CODES)
    squared = squared_distances(normalised(predictor, TABLE), y) + 8 / 3 * squared_distances(inputs, y)
    expected = (squared.min(1) + 8 / 4 * 2 * np.log((counts.max() + 1) / (counts[CODES] + 1))) ** 0.5
    predictor.save(tmp_path / "model")
    for own in (predictor, feduq.load(tmp_path / "model")):
        np.testing.assert_allclose(own.predict(TABLE).scores["distance"], expected, rtol=1e-4)


def test_the_inputs_moments_are_recovered_beside_a_counted_category():
    model = unwrap(with_many_levels(0))
    distance, inputs = model.calibrated.distance, model.schema.encoder.distance_inputs
    (x,), y = model.sampler.batches(model.read(TABLE).x), TABLE["y"].to_numpy()
    x, counted = pd.DataFrame(x.double().numpy()), distance.projection.is_counted(inputs).numpy()
    means = x.mean()
    variances = np.where(counted, 0, (x - x.groupby(y).transform("mean")).var(ddof=0))
    np.testing.assert_allclose(distance.mean_inputs(inputs), means, atol=1e-6)
    np.testing.assert_allclose(distance.input_variances(inputs, 1500), variances, atol=1e-5)


def test_a_reason_names_the_far_number_and_not_the_category_beside_it():
    reasons = with_many_levels(0.2).predict(TABLE[:3].assign(dose=40.0, code=["c0", "c1", "new"])).reasons
    assert [own.startswith("dose is 40") and "code" not in own for own in reasons[:2]] == [True, True]


@pytest.mark.usefixtures("torchlib_read_once")
def test_folded_features_and_counted_categories_are_exported(tmp_path):
    pytest.importorskip("onnxruntime")
    settings = {"target": "y", "hidden": "4,400", "min_rows": 1, "categorical": "code"}
    predictor = feduq.fit("mlp", TABLE, **settings | PLAIN)
    assert unwrap(predictor).calibrated.distance.blocks == (384, 3, 1)
    predictor.export(tmp_path / "m.onnx", data=TABLE)  # which refuses a file that answers otherwise


@pytest.mark.parametrize(
    "make",
    [
        lambda: Projection(0),
        lambda: Projection(4, ((0, 5), (3, 9))),
        lambda: Distance(torch.zeros(3), torch.zeros(1, 2), blocks=(10**6,)),
    ],
)
def test_a_projection_or_blocks_out_of_range_are_refused(make):
    with pytest.raises(ValueError, match=r"out of range|do not fit"):
        make()

import numpy as np
import pytest
import torch
from samples import blobs, coordinator, images
from torch import nn

import feduq
from feduq.data import sources
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.encoders.window import WindowEncoder
from feduq.schema.schema import Schema
from feduq.tasks.survival import Survival


def test_workers_with_different_labels_share_one_order():
    x, y = blobs(90, spread=0.2)
    names = np.array(["fox", "cat", "dog"])[y]
    data = [(x[names != absent], names[names != absent]) for absent in ("fox", "cat")]
    predictor = feduq.fit("linear", data, rounds=20)
    assert predictor.classes == ["cat", "dog", "fox"]
    assert (predictor.predict(x).labels == names).all()


def test_whole_floats_and_integers_are_the_same_labels():
    x, y = blobs(30)
    assert feduq.fit("linear", [(x, y * 5), (x, y * 5.0)], rounds=1).classes == [0, 5, 10]


def test_scaling_equals_that_of_the_pooled_rows_even_far_from_zero():
    rng = np.random.default_rng(0)
    parts = [1e9 + shift + rng.standard_normal((size, 3)) for shift, size in ((0, 7), (3, 50))]
    schema = coordinator("linear", [(x, np.arange(len(x)) % 2) for x in parts]).setup.schema
    pooled = np.concatenate(parts)
    np.testing.assert_allclose(schema.store(pooled), (pooled - pooled.mean(0)) / pooled.std(0), atol=1e-5)


@pytest.mark.parametrize("channels", [(), (3,)])
def test_built_in_models_get_standardised_channels(channels):
    x, y = images(20, channels=channels)
    schema = coordinator("cnn", [(x, y)]).setup.schema
    std, mean = torch.std_mean(schema.encoder.feed(schema.store(x)), (0, 2, 3), correction=0)
    np.testing.assert_allclose([mean, std], [[0] * len(mean), [1] * len(mean)], atol=1e-5)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        (images(4, channels=(3,))[0], lambda x: torch.tensor(x).permute(0, 3, 1, 2) / 255),
        (images(4)[0], lambda x: torch.tensor(x)[:, None] / 255),
        (images(4, channels=(3,))[0].astype(float), lambda x: torch.tensor(x).float()),
        (np.arange(12).reshape(4, 3), torch.tensor),
    ],
)
def test_an_own_model_gets_the_input_as_documented(x, expected):
    class Probe(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1).float())

    schema = coordinator(lambda: Probe(x[0].size, 2), [(x, np.arange(4) % 2)]).setup.schema
    torch.testing.assert_close(schema.encoder.feed(schema.store(x)), expected(x))


def test_files_with_one_stem_are_told_apart_by_their_folders():
    assert list(sources.named(["a/x/data.npz", "b/y/data.npz", "c/other.npz"], "")) == ["x/data", "y/data", "other"]


@pytest.mark.parametrize("rows_ahead", [0, 3])
def test_a_task_and_an_encoder_keep_their_own_fields_of_one_name(rows_ahead):
    encoder = WindowEncoder.over(TableEncoder.with_features([Feature("wear", "number")]), 4, (), rows_ahead)
    schema = Schema(encoder, Survival(horizon=9.5, cuts=(0, 9.5)))
    assert Schema.from_json(schema.to_json()) == schema

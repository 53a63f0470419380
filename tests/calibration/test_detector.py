import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from torch import nn

import feduq
from feduq.calibration.mahalanobis import fit_layer_distance
from feduq.inference.predictor import unwrap
from feduq.models.inner_layers import find_inner_layers

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"workers": 2, "method": "global", "rounds": 4, "calibration_share": 0.5}


def pictures(rows, seed):
    """Smooth textures, whose class is the brighter half."""
    rng = np.random.default_rng(seed)
    x, y = 128 + 120 * gaussian_filter(rng.normal(size=(rows, 12, 12)), (0, 1, 1)), rng.integers(0, 2, rows)
    x[:, :6] += 15 * (2 * y - 1)[:, None, None]
    return x.clip(0, 255).astype(np.uint8), y


def own_network(input_shape, outputs):
    layers = nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(48, 5), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(5, outputs))


@pytest.fixture(scope="module")
def cnn():
    return feduq.fit("cnn", pictures(900, 0), width=4, **QUICK)


def test_blank_flat_and_static_pictures_are_unfamiliar_and_ordinary_ones_seldom(cnn):
    new = pictures(1000, 1)[0]
    static = np.random.default_rng(2).integers(0, 256, new.shape, np.uint8)
    flagged = [np.mean(cnn.predict(x).status == "unfamiliar") for x in (new, new * 0 + 128, 96 + new // 4, static)]
    assert 0.02 < flagged[0] < 0.08
    assert min(flagged[1:]) > 0.97


def test_the_score_alone_decides_the_status(cnn):
    answers = cnn.predict(pictures(400, 1)[0])
    scores, flagged = answers.scores["ood_score"], answers.status == "unfamiliar"
    assert scores[flagged].min() > scores[~flagged].max()


def test_a_row_that_only_its_category_makes_unfamiliar_scores_above_all_familiar_rows():
    rng = np.random.default_rng(0)
    frame = {"a": rng.normal(size=400), "b": rng.normal(size=400), "ward": rng.choice(list("xyz"), 400)}
    frame = pd.DataFrame(frame).assign(y=lambda own: own["a"] > 0)
    model = feduq.fit("linear", frame, target="y", **QUICK)
    answers = model.predict(frame.assign(ward=np.where(frame.index < 50, "new", frame["ward"])))
    scores, flagged = answers.scores["ood_score"], answers.status == "unfamiliar"
    assert flagged[:50].all()
    assert scores[flagged].min() > scores[~flagged].max()
    assert scores[50:] == pytest.approx(answers.scores["distance"][50:])


def test_the_score_of_your_own_network_is_that_of_a_slow_loop_over_the_pooled_rows():
    (x, y), new = pictures(300, 0), pictures(30, 1)[0]
    predictor = feduq.fit(own_network, (x, y), min_rows=1, **QUICK | {"calibration_share": 0})
    module, encoder = own_network(None, 2), unwrap(predictor).schema.encoder
    module.load_state_dict(predictor.state_dicts()[0])

    @torch.no_grad()
    def seen(x):
        inputs = encoder.feed(encoder.store(x))
        maps = module[:2](inputs).double().numpy()
        floor = 1e-3 * np.mean(maps**2, (1, 2, 3))[:, None]
        return np.c_[maps.mean((2, 3)), np.log(maps.var((2, 3)) + floor)], module[:5](inputs).double().numpy()

    def parts(rows):
        found = [predictor.predict(rows).scores["distance"]]
        for known, own, least in zip(seen(x), seen(rows), (0.01, 1), strict=True):
            spread = known.std(0).clip(min=least * known.std(0).mean())
            known, own = known / spread, own / spread
            means, size = np.array([known[y == k].mean(0) for k in (0, 1)]), known.shape[1]
            covariance, shrinkage = np.cov((known - means[y]).T, bias=True), size / (size + len(x))
            inverse = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * covariance.trace() / size * np.eye(size))
            found.append([min((row - mean) @ inverse @ (row - mean) for mean in means) ** 0.5 for row in own])
        with torch.no_grad():
            softened = (module(encoder.feed(encoder.store(rows))).double() / 4).softmax(1).numpy()
        entropy = -(softened * np.log(softened)).sum(1)
        return np.log([*found, entropy / (np.log(2) - entropy)]).T

    median, high = np.quantile(parts(x), [0.5, 0.9], 0, method="inverted_cdf")
    expected = np.maximum(0, 1 + (parts(new) - median) / (high - median)) @ [0.5, 0.5, 0.5, 1]
    assert predictor.predict(new).scores["ood_score"] == pytest.approx(expected, rel=0.03, abs=0.05)


def test_pixels_that_few_rows_move_do_not_use_up_the_false_alarms():
    def mlp():
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8))

    x, y = load_digits(return_X_y=True)
    model = feduq.fit(mlp, (x[y > 1] / 16, y[y > 1]), **QUICK | {"rounds": 10})
    assert np.mean(model.predict(x[y <= 1] / 16).status == "unfamiliar") > 0.35


def test_saving_masks_and_other_batches_leave_the_score_as_it_is(cnn, tmp_path):
    new = pictures(40, 1)[0]
    cnn.save(tmp_path / "model")
    expected = cnn.predict(new).scores["ood_score"]
    assert (feduq.load(tmp_path / "model").predict(new).scores["ood_score"] == expected).all()
    assert cnn.predict(new[:1]).scores["ood_score"] == pytest.approx(expected[:1], rel=1e-3)
    again = {"start_from": cnn, **QUICK, "workers": 3, "rounds": 0}
    plain, masked = (feduq.fit("auto", pictures(900, 0), secure=own, **again) for own in (False, True))
    assert masked.predict(new).scores["ood_score"] == pytest.approx(plain.predict(new).scores["ood_score"], rel=0.02)


def test_with_folds_each_member_reads_its_own_layers_and_the_false_alarms_hold():
    model = feduq.fit("cnn", pictures(400, 0), width=4, workers=2, rounds=3, method="cross-ensemble", members=3)
    first, second = (own.means for own in unwrap(model).calibrated.detector.layers[0][:2])
    assert not first.allclose(second)
    new = pictures(1000, 1)[0]
    assert np.mean(model.predict(new).status == "unfamiliar") < 0.07
    assert (model.predict(new * 0).status == "unfamiliar").all()


def test_a_model_whose_layers_are_hidden_on_loading_is_refused(tmp_path):
    feduq.fit(own_network, pictures(100, 0), **QUICK).save(tmp_path / "model")
    with pytest.raises(feduq.FeduqError, match="lacks or hides"), pytest.warns(DeprecationWarning, match="jit"):
        feduq.load(tmp_path / "model", model=lambda: torch.jit.script(own_network(None, 2)))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.mixer, self.unused, self.last = (nn.Linear(3, 3) for _ in range(5))

    def forward(self, x):
        x = self.second(self.first(x))
        return self.last(self.mixer(x.flatten(0, 1)).view_as(x).mean(1))


def test_only_layers_that_get_one_entry_for_each_row_are_read():
    module = Tokens()
    found = find_inner_layers(module, module.last, [torch.zeros(2, 4, 3), torch.zeros(3, 4, 3)])
    assert [(own.layer, own.values) for own in found] == [(module.first, 6), (module.second, 6)]
    deep = nn.Sequential(*(nn.Linear(2, 2) for _ in range(30)))
    found = find_inner_layers(deep, deep[-1], [torch.zeros(2, 2)])
    assert (len(found), found[0].layer, found[-1].layer) == (8, deep[0], deep[-2])


@given(st.integers(0, 99), st.lists(st.floats(0.5, 20), min_size=3, max_size=3))
def test_a_layer_s_distance_does_not_depend_on_the_units_of_its_values(seed, units):
    values = torch.from_numpy(np.random.default_rng(seed).normal(size=(40, 3)))
    plain, scaled = (
        fit_layer_distance(torch.tensor([40]), own.sum(0)[None], own.T @ own)(own)
        for own in (values, values * torch.tensor(units))
    )
    torch.testing.assert_close(plain, scaled, rtol=1e-4, atol=1e-4)

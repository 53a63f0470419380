"""Frozen weights travel at most once, are stored once, and never change."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from samples import blobs, sites
from torch import nn

import feduq
from feduq.inference.predictor import unwrap

DATA, X = sites(40, 50, 60), blobs(9, seed=7)[0]
TRAINABLE = 4 * (8 * 3 + 3)  # bytes
QUICK = {"members": 4, "samples": 3, "swag_steps": 2, "swag_rounds": 2}


def pretrained(width=3000):
    """A factory whose frozen body is the same at every call."""
    torch.manual_seed(1)
    body = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 8)).requires_grad_(False)
    return lambda: nn.Sequential(body, nn.Linear(8, 3))


def traffic(predictor):
    run = feduq.evaluate(predictor, blobs(9))
    return run["bytes_up"], run["bytes_down"], run["calibration_bytes"]


@pytest.mark.parametrize("method", ["global", "global-ensemble", "local-ensemble", "swag", "swag-rounds", "laplace"])
def test_traffic_does_not_depend_on_the_size_of_the_base(method):
    small, large = (
        traffic(feduq.fit(pretrained(width), DATA, method=method, rounds=2, **QUICK)) for width in (300, 3000)
    )
    assert large[:2] == small[:2]
    assert large[2] == pytest.approx(small[2], rel=0.1)  # the histograms have other bins filled
    if method == "global":
        assert large[:2] == (2 * 3 * TRAINABLE,) * 2


def test_a_base_that_the_factory_does_not_give_travels_once_to_each_worker():
    make = pretrained()
    weights = {name: tensor + 0.01 for name, tensor in make().state_dict().items()}
    frozen = sum(weight.nbytes for weight in make().parameters() if not weight.requires_grad)
    predictor = feduq.fit(make, DATA, method="global-ensemble", rounds=5, members=2, start_from=weights)
    assert traffic(predictor)[1] == 3 * (frozen + 5 * 2 * TRAINABLE)
    assert predictor.state_dicts()[1]["0.0.weight"].equal(weights["0.0.weight"])


@pytest.mark.parametrize("method", ["global-ensemble", "swag"])
def test_a_saved_model_and_a_checkpoint_do_not_repeat_the_base(tmp_path, method):
    make = pretrained()
    predictor = feduq.fit(make, DATA, method=method, rounds=2, resume=tmp_path / "c", **QUICK)
    predictor.save(tmp_path / "model")
    frozen = sum(weight.nbytes for weight in make().parameters() if not weight.requires_grad)
    stored = load_file(tmp_path / "model/weights.safetensors")
    assert frozen < sum(own.nbytes for name, own in stored.items() if not name.startswith("distance")) < 1.05 * frozen
    assert sum(file.stat().st_size for file in (tmp_path / "c").iterdir()) < 0.05 * frozen
    assert (feduq.load(tmp_path / "model", pretrained()).sample(X) == predictor.sample(X)).all()


def test_a_checkpoint_refuses_another_base(tmp_path):
    make = pretrained()
    feduq.fit(make, DATA, rounds=1, resume=tmp_path)
    make()[0][0].bias.add_(1)
    with pytest.raises(feduq.FeduqError, match="frozen weights or layers have changed"):
        feduq.fit(make, DATA, rounds=1, resume=tmp_path)


def drawn_anew(width):
    return lambda: nn.Sequential(nn.Linear(4, width).requires_grad_(False), nn.Linear(width, 3))


def test_members_keep_a_small_random_base_of_their_own_through_saving(tmp_path):
    predictor = feduq.fit(drawn_anew(8), DATA, method="global-ensemble", rounds=2)
    assert len({float(member["0.weight"][0, 0]) for member in predictor.state_dicts()}) == 3
    predictor.save(tmp_path / "model")
    assert (feduq.load(tmp_path / "model", drawn_anew(8)).sample(X) == predictor.sample(X)).all()


def test_members_share_a_large_random_base_with_a_warning(monkeypatch):
    monkeypatch.setattr("feduq.models.network._MOST_OWN_FROZEN", 39)
    with pytest.warns(feduq.FeduqWarning, match="share those of the first"):
        members = feduq.fit(drawn_anew(8), DATA, method="global-ensemble", rounds=2, seed=3).state_dicts()
    alone = feduq.fit(drawn_anew(8), DATA, rounds=2, seed=3).state_dicts()[0]
    assert all(member["0.weight"].equal(alone["0.weight"]) for member in members)


def with_norm(frozen, affine=True):
    body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8, affine=affine)).requires_grad_(not frozen)
    body[1].running_mean.fill_(0.5)
    return nn.Sequential(body.eval(), nn.Linear(8, 3))


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("frozen", [True, False])
def test_a_batch_norm_in_evaluation_mode_keeps_its_statistics_if_it_is_frozen(engine, affine, frozen):
    predictor = feduq.fit(lambda: with_norm(frozen, affine), DATA, method="swag", rounds=2, engine=engine, **QUICK)
    model = unwrap(predictor)
    for weights in (predictor.state_dicts()[0], model.network.state_dict(model.posterior.draws[1])):
        assert bool((weights["0.1.running_mean"] == 0.5).all()) == frozen
        assert bool(weights["0.1.num_batches_tracked"] == 0) == frozen


def test_a_frozen_batch_norm_normalises_by_its_statistics_in_training():
    torch.manual_seed(0)
    module, (x, y) = with_norm(True), map(torch.tensor, DATA[0])
    settings = {"rounds": 1, "batch_size": 99, "lr": 1, "momentum": 0, "weight_decay": 0, "calibration_share": 0}
    trained = feduq.fit(lambda: module, [(x, y)], **settings).state_dicts()[0]
    nn.functional.cross_entropy(module(x), y).backward()
    np.testing.assert_allclose(trained["1.weight"], (module[1].weight - module[1].weight.grad).detach(), atol=1e-6)

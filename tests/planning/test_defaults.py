"""What feduq chooses where the user leaves the normalisation and the optimisers open, and that a config repeats it."""

import tomllib

import numpy as np
import pytest
from samples import assert_same_weights, blobs, coordinator, images, net, risks
from sklearn.datasets import load_digits

import feduq
from feduq import FeduqError
from feduq.cli.flags import merged

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TABLE, PICTURES = risks(2400).drop(columns=["dose", "site"]), images(80)
OF_TABLE = {"target": "outcome", "workers": 4}


def chosen(model, data, names, **settings):
    resolved = coordinator(model, data, **settings).settings
    return tuple(getattr(resolved, name) for name in names.split())


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, ("adamw", True, 0.62)),
        ({"rounds": 3}, ("adamw", True, 0.62)),
        ({"workers": 40}, ("sgd", False, 1e-4)),
        ({"partition": "classes:1"}, ("sgd", False, 1e-4)),
        ({"lr": 0.1}, ("sgd", False, 1e-4)),
        ({"optimizer": "adamw"}, ("adamw", False, 1e-4)),
        ({"numbers": "standard"}, ("sgd", False, 1e-4)),
    ],
)
def test_adamw_is_for_a_large_table_at_like_workers_unless_the_user_has_an_optimiser_in_mind(more, expected):
    assert chosen("auto", TABLE, "optimizer keep_momentum weight_decay", **OF_TABLE | more) == expected


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({}, ("batch", "muon")),
        ({"partition": "classes:1"}, ("group", "muon")),
        ({"partition": "classes:1", "norm": "batch"}, ("batch", "muon")),
        ({"rounds": 5, "local_steps": 4}, ("batch", "muon")),
        ({"rounds": 5}, ("batch", "sgd")),
        ({"local_steps": 40}, ("batch", "sgd")),
        ({"swag_lr": 0.01}, ("batch", "muon")),
        ({"aggregator": "median"}, ("batch", "sgd")),
        ({"sync_threshold": 1}, ("batch", "sgd")),
        ({"epsilon": 8}, ("group", "sgd")),
    ],
)
def test_the_norm_follows_the_skew_and_muon_needs_short_plain_rounds(more, expected):
    assert chosen("cnn", PICTURES, "norm server_optimizer", workers=4, **more) == expected


def test_skewed_workers_take_more_steps_but_no_more_rounds():
    both = [chosen("cnn", PICTURES, "rounds local_steps", workers=4, partition=own) for own in ("iid", "classes:1")]
    assert both == [(50, 8), (50, 16)]


def test_a_private_run_keeps_its_momentum_and_a_users_model_trains_plainly():
    assert chosen("mlp", blobs(90), "keep_momentum", workers=2, epsilon=8) == (True,)
    assert chosen(net, blobs(90), "optimizer keep_momentum server_optimizer", workers=2) == ("sgd", False, "sgd")


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("mlp", {"norm": "group"}, "mlp has no norm"),
        (net, {"norm": "group"}, "setting of the built-in models"),
        ("cnn", {"norm": "batch", "epsilon": 8}, "BatchNorm mixes the rows"),
        ("cnn", {"numbers": "bins"}, "for the columns of a table"),
    ],
)
def test_a_choice_that_cannot_apply_is_refused(model, settings, message):
    with pytest.raises(FeduqError, match=message):
        coordinator(model, PICTURES, workers=2, **settings)


@pytest.mark.parametrize(
    ("model", "data", "settings"),
    [("mlp", TABLE, OF_TABLE), ("cnn", PICTURES, {"workers": 2, "partition": "classes:1", "width": 4})],
)
def test_the_config_records_each_choice_and_repeats_the_run(model, data, settings, tmp_path):
    first = feduq.fit(model, data, rounds=3, local_steps=2, **settings)
    first.save(tmp_path / "model")
    config = tomllib.loads((tmp_path / "model/config.toml").read_text())
    assert {"numbers" if model == "mlp" else "norm", "optimizer", "keep_momentum", "server_optimizer"} <= set(config)
    again = feduq.fit(config.pop("model"), data, **config)
    assert_same_weights(again.state_dicts()[0], first.state_dicts()[0], rtol=0, atol=0)


def test_a_flag_that_muon_does_not_suit_drops_it_and_its_rate_from_a_config(tmp_path):
    (config := tmp_path / "config.toml").write_text('server_optimizer = "muon"\nserver_lr = 3\nlr = 0.03\nseed = 4')
    assert merged(config, None, aggregator="median") == {"seed": 4, "aggregator": "median"}
    assert merged(config, None, seed=5)["lr"] == 0.03


def test_a_flag_that_adamw_was_not_chosen_for_drops_it_and_its_rounds_from_a_config(tmp_path):
    feduq.fit("auto", TABLE, rounds=1, calibration_share=0, **OF_TABLE).save(tmp_path / "model")
    left = merged(tmp_path / "model/config.toml", None, epsilon=3)
    assert not {"optimizer", "lr", "keep_momentum", "weight_decay", "rounds", "numbers"} & set(left)


def test_training_further_keeps_muon_with_its_short_rounds_unless_epochs_are_asked_for():
    start = feduq.fit("cnn", PICTURES, workers=2, width=4, method="global", rounds=1, local_steps=3)
    names = "server_optimizer local_steps lr"
    assert chosen("auto", PICTURES, names, start_from=start, rounds=2) == ("muon", 3, start.config["lr"])
    assert chosen("auto", PICTURES, names, start_from=start, local_epochs=1) == ("sgd", None, 0.28)


@pytest.mark.parametrize("norm", ["batch", "group"])
def test_a_state_dict_brings_its_norm(norm):
    weights = feduq.fit("cnn", PICTURES, workers=2, width=4, method="global", rounds=1, norm=norm).state_dicts()[0]
    assert chosen("cnn", PICTURES, "norm", workers=2, width=4, start_from=weights) == (norm,)


def test_a_model_that_is_trained_further_keeps_its_norm_whatever_the_new_skew():
    start = feduq.fit("cnn", PICTURES, workers=2, partition="classes:1", width=4, method="global", rounds=1)
    assert feduq.fit("auto", PICTURES, partition="iid", start_from=start, rounds=1).config["norm"] == "group"
    with pytest.raises(FeduqError, match="norm is batch, but the model to start from has group"):
        feduq.fit("auto", PICTURES, start_from=start, norm="batch")


def test_every_method_learns_skewed_images_at_the_chosen_rate():
    x, y = load_digits(return_X_y=True)
    x = (x.reshape(-1, 8, 8) * 15).astype(np.uint8)
    comparison = feduq.compare(
        "cnn", (x, y), workers=10, partition="classes:4", width=8, rounds=16, local_steps=4, members=2, samples=2
    )
    accuracies = {run["method"]: run["accuracy"] for run in comparison.runs}
    assert not comparison.failures
    assert accuracies.pop("local-ensemble") > 0.4
    assert min(accuracies.values()) > 0.8

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed, net, normed, sites
from scipy.linalg import polar

import feduq
from feduq.federation.aggregators import Mean
from feduq.federation.protocol import Assignment, TrainReply
from feduq.federation.round_average import Averaging, RoundAverage
from feduq.federation.server_optimizers import SERVER_MUON
from feduq.models.weight_layout import State
from feduq.worker.local_workers import LocalWorkers

DATA, MAKE = sites(9, 20, 31), fixed(lambda: net(dropout=0))
LOCAL = PLAIN_SGD | {"local_steps": 2, "batch_size": 99, "lr": 0.1}
TORCH = {"sgd": torch.optim.SGD, "momentum": partial(torch.optim.SGD, momentum=0.9), "adam": torch.optim.Adam}


def by_hand(name, rate, rounds):
    """Each worker takes two full-batch steps, and torch's optimiser gets minus their mean delta as its gradient."""
    model = MAKE()
    server = TORCH[name](model.parameters(), lr=rate)
    for _ in range(rounds):
        gradients = [torch.zeros_like(weight) for weight in model.parameters()]
        for x, y in DATA:
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                F.cross_entropy(local(torch.tensor(x)), torch.tensor(y)).backward()
                optimizer.step()
            for gradient, old, new in zip(gradients, model.parameters(), local.parameters(), strict=True):
                gradient += (old - new).detach() * len(y) / 60
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
        server.step()
    return model.state_dict()


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize(("name", "rate"), [("sgd", 1), ("sgd", 1.7), ("momentum", 0.6), ("adam", 0.02)])
def test_a_server_optimiser_equals_torchs_on_the_same_deltas(engine, name, rate):
    predictor = feduq.fit(MAKE, DATA, rounds=6, server_optimizer=name, server_lr=rate, engine=engine, **LOCAL)
    assert_same_weights(predictor.state_dicts()[0], by_hand(name, rate, 6))


def test_sgd_at_rate_one_is_the_default_bit_for_bit():
    named, plain = (
        feduq.fit(normed, DATA, rounds=3, **more) for more in ({"server_optimizer": "sgd", "server_lr": 1}, {})
    )
    assert_same_weights(named.state_dicts()[0], plain.state_dicts()[0], rtol=0, atol=0)


def test_batch_norms_statistics_are_averaged_and_not_optimised():
    adam, plain = (
        feduq.fit(normed, DATA, rounds=1, server_optimizer=name).state_dicts()[0] for name in ("adam", "sgd")
    )
    assert adam["1.running_var"].equal(plain["1.running_var"])
    assert not adam["1.weight"].allclose(plain["1.weight"])


def test_each_member_has_its_own_state():
    settings = {"rounds": 4, "server_optimizer": "momentum"}
    first = feduq.fit(net, DATA, method="global-ensemble", **settings).state_dicts()[0]
    assert_same_weights(first, feduq.fit(net, DATA, method="global", **settings).state_dicts()[0])


@pytest.mark.parametrize("method", ["local-ensemble", "pooled"])
def test_a_method_that_averages_nothing_has_no_server_optimiser(method):
    adam, plain = (feduq.fit(net, DATA, method=method, rounds=3, server_optimizer=name) for name in ("adam", "sgd"))
    assert (adam.sample(blobs(9)[0]) == plain.sample(blobs(9)[0])).all()


def test_swags_mean_is_the_mean_of_the_workers_means():
    settings = {"method": "swag", "rounds": 0, "start_from": MAKE().state_dict(), "calibration_share": 0}
    adam, plain = (feduq.fit(MAKE, DATA, server_optimizer=name, **settings) for name in ("adam", "sgd"))
    np.testing.assert_array_equal(adam.sample(blobs(9)[0]), plain.sample(blobs(9)[0]))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server_optimizer": "adamw"}, 'Did you mean "adam"'),
        ({"aggregator": "medain"}, 'Did you mean "median"'),
        ({"task": "regresion"}, 'Did you mean "regression"'),
        ({"server_optimizer": "momentum", "sync_threshold": 1}, "needs the server_optimizer sgd"),
        ({"server_lr": 1e9, "rounds": 9}, "lr or server_lr"),
    ],
)
def test_a_mistake_is_named(settings, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.fit(net, DATA, **settings)


def test_a_flag_for_another_server_optimiser_drops_the_configs_rate(cli, files):
    assert cli("fit --train train.npz --rounds 1 --out a")[0] == 0
    assert cli("fit --config a/config.toml --server-optimizer adam --out b")[0] == 0
    assert [feduq.load(name).config["server_lr"] for name in "ab"] == [1, 0.01]


def test_muon_is_nesterov_momentum_with_the_polar_factor_of_each_hidden_layer():
    shapes, state, velocity = [(3, 2, 2, 2), (3,), (5, 3), (2, 5), (2,)], {}, 0
    for seed in range(3):
        delta = np.random.default_rng(seed).standard_normal(54)
        velocity = 0.6 * velocity + delta
        parts = np.split(delta + 0.6 * velocity, [24, 27, 42, 52])
        for at in (0, 2):
            unitary = polar(parts[at].reshape(shapes[at][0], -1))[0].ravel()
            parts[at] = unitary * np.linalg.norm(parts[at]) / np.linalg.norm(unitary)
        parts[3] = parts[3] / 10
        got = SERVER_MUON.direction(torch.tensor(delta).float(), state, shapes)
        np.testing.assert_allclose(got, np.concatenate(parts), atol=0.02)


def test_muon_leaves_a_layer_that_did_not_move():
    assert not SERVER_MUON.direction(torch.zeros(12), {}, [(2, 3), (2, 3)]).any()


@pytest.mark.parametrize("method", ["pooled", "local-ensemble"])
def test_a_run_without_a_server_step_makes_up_for_muons_lower_rate(method):
    muon, plain = (
        feduq.fit(MAKE, DATA, rounds=3, method=method, **LOCAL | more).state_dicts()[0]
        for more in ({"server_optimizer": "muon", "server_lr": 4, "lr": 0.025}, {})
    )
    assert_same_weights(muon, plain)


def test_muon_does_not_lengthen_the_way_from_one_member_to_another():
    none = torch.zeros(0, dtype=torch.int64)
    members = {0: State(torch.zeros(2), none), 1: State(torch.full((2,), 8.0), none)}
    average = RoundAverage(members, Averaging({"a": 3.0, "b": 1.0}, 2, Mean, SERVER_MUON, 3.0, [(2,)]))
    untrained = State(torch.zeros(2, 2), none.expand(2, 0))
    average.add(TrainReply((Assignment("a", 0, 0), Assignment("b", 1, 0)), torch.zeros(2), untrained))
    assert average.step({})[0].floats.tolist() == [2, 2]


def test_swag_rounds_under_muon_take_steps_as_long_as_swag_lr_says(monkeypatch):
    rates, train = [], LocalWorkers.train
    monkeypatch.setattr(LocalWorkers, "train", lambda *a: rates.append(a[1].plan.lr * a[1].plan.lr_factor) or train(*a))
    for method in ("swag", "swag-rounds"):
        feduq.fit(MAKE, DATA, rounds=1, method=method, server_optimizer="muon", swag_lr=0.06, swag_rounds=2, **LOCAL)
    assert rates == pytest.approx([0.1, 0.06, 0.1, 0.02, 0.02])

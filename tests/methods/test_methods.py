import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from samples import PLAIN_SGD, TRAINING_METHODS, assert_same_weights, blobs, coordinator, fixed, net, normed, sites
from torch import nn

import feduq
from feduq.federation.traffic import Cost
from feduq.methods.method_spec import Fitted
from feduq.methods.posterior_draws import refresh_batch_norm
from feduq.worker.local_workers import LocalWorkers

pytestmark = pytest.mark.filterwarnings("ignore:The guarantee needs")

DATA, TEST = sites(30, 45, 60, 30, 45), blobs(60, seed=9)
BYTES = 4 * (4 * 8 + 8 + 8 * 3 + 3)  # of one `net`


@pytest.fixture(scope="module")
def runs():
    comparison = feduq.compare(net, DATA, TEST, rounds=12, members=2, lr=0.2, batch_size=8)
    return {run["method"]: run for run in comparison.runs}


@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_every_method_learns_and_gives_the_same_alone_as_in_a_comparison(runs, method):
    alone = feduq.evaluate(feduq.fit(net, DATA, method=method, rounds=12, members=2, lr=0.2, batch_size=8), TEST)
    assert alone["accuracy"] > 0.9
    for figure in ("nll", "bytes_up", "bytes_down"):
        assert alone[figure] == pytest.approx(runs[method][figure], rel=1e-3)


@pytest.mark.parametrize(
    ("method", "up", "down"),
    [
        ("global", 12, 12),
        ("local-ensemble", 1, 1),
        ("global-ensemble", 24, 24),
        ("coordinators-fixed", 12, 12),
        ("coordinators-random", 12, 12),
        ("mc-dropout", 12, 12),
        ("swag", 14, 13),
        ("swag-rounds", 17, 17),
        ("rotating-ensemble", 12, 12),
        ("pooled", 0, 0),
    ],
)
def test_bytes_are_models_sent_times_workers(runs, method, up, down):
    assert (runs[method]["bytes_up"], runs[method]["bytes_down"]) == (up * 5 * BYTES, down * 5 * BYTES)


def test_methods_that_share_training_train_once(monkeypatch):
    assignments, train = [], LocalWorkers.train
    monkeypatch.setattr(
        LocalWorkers, "train", lambda self, request: assignments.extend(request.assignments) or train(self, request)
    )
    feduq.compare(net, DATA, TEST, methods="global-ensemble,swag,mc-dropout,global", rounds=3, members=2)
    assert len(assignments) == 5 * (2 * 3 + 1)


@pytest.mark.parametrize(
    ("method", "members"), [("local-ensemble", 5), ("global-ensemble", 4), ("coordinators-fixed", 4)]
)
def test_members_differ_and_own_their_weights(method, members):
    predictor = feduq.fit(net, DATA, method=method, rounds=1)
    before, weights = predictor.sample(TEST[0]), predictor.state_dicts()
    assert len({tuple(member["0.bias"].tolist()) for member in weights}) == members
    second = copy.deepcopy(weights[1])
    weights[0]["0.weight"].zero_()
    assert_same_weights(weights[1], second)
    assert (predictor.sample(TEST[0]) == before).all()


def test_a_local_member_has_seen_no_other_worker():
    first, other = (
        feduq.fit(net, [DATA[0], second], method="local-ensemble", rounds=3, lr=0.1).state_dicts()
        for second in DATA[1:3]
    )
    assert_same_weights(first[0], other[0])


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_swag_draws_from_the_gaussian_of_the_workers_own_steps(engine):
    make, data = fixed(lambda: nn.Linear(4, 3)), sites(6, 18)
    means, variances = [], []
    for x, y in data:
        model, snapshots = make(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model(torch.tensor(x)), torch.tensor(y)).backward()
            optimizer.step()
            snapshots.append(nn.utils.parameters_to_vector(model.parameters()).detach())
        means.append(torch.stack(snapshots).mean(0))
        variances.append(torch.stack(snapshots).var(0, correction=0))
    settings = {"rounds": 0, "swag_steps": 4, "swag_lr": 0.1, "samples": 1000, "engine": engine, **PLAIN_SGD}
    posterior = feduq.fit(make, data, method="swag", start_from=make().state_dict(), **settings)._model.posterior
    torch.testing.assert_close(posterior.members.floats[0], means[0] / 4 + means[1] * 3 / 4)
    std = (variances[0] / 16 + variances[1] * 9 / 16).sqrt()
    torch.testing.assert_close(posterior.draws.floats.std(0), std, rtol=0.1, atol=0)


def test_batch_norm_is_refreshed_for_a_draws_weights():
    model = lambda: nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1), nn.Linear(1, 2))  # noqa: E731
    federation = coordinator(model, [(np.float32([[1], [2]]), [0, 1]), (np.float32([[3], [4]]), [0, 1])])
    draws = federation.starts([0])[0][None]
    views = federation.network.layout.views(draws)
    views["0.weight"].fill_(2)
    refresh_batch_norm(Fitted(federation, draws, Cost(), []), draws)
    assert views["1.running_mean"].item() == 5
    assert views["1.running_var"].item() == pytest.approx(np.var([2, 4, 6, 8], ddof=1))


@pytest.mark.parametrize("form", ["predictor", "folder", "state_dict", "safetensors"])
def test_swag_added_to_a_finished_model_starts_from_its_weights(tmp_path, form):
    finished = feduq.fit(net, DATA, rounds=3, method="global")
    finished.save(tmp_path / "model")
    save_file(finished.state_dicts()[0], tmp_path / "w.safetensors")
    start = {
        "predictor": finished,
        "folder": tmp_path / "model",
        "state_dict": finished.state_dicts()[0],
        "safetensors": tmp_path / "w.safetensors",
    }[form]
    same = feduq.fit(net, DATA, start_from=start, rounds=0)
    assert_same_weights(same.state_dicts()[0], finished.state_dicts()[0], rtol=0, atol=0)
    added = feduq.fit(net, DATA, start_from=start, rounds=0, method="swag", swag_lr=0.01)
    assert (added.sample(TEST[0]) == feduq.fit(net, DATA, rounds=3, method="swag", swag_lr=0.01).sample(TEST[0])).all()


def test_an_ensemble_cannot_be_made_of_one_finished_model():
    with pytest.raises(feduq.FeduqError, match="copies"):
        feduq.fit(net, DATA, start_from=net().state_dict(), rounds=0, method="global-ensemble")


def test_weights_of_another_network_are_refused_by_name():
    with pytest.raises(feduq.FeduqError, match=r"3\.weight is missing"):
        feduq.fit(net, DATA, start_from=normed().state_dict(), rounds=1)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_a_seed_gives_one_result_and_the_callers_state_is_left_alone(engine):
    body, data = nn.Linear(4, 4), copy.deepcopy(DATA)
    kept = copy.deepcopy(body.state_dict())

    def samples(seed):
        model = lambda: nn.Sequential(nn.ReLU(inplace=True), body, normed())  # noqa: E731
        return feduq.fit(model, data, method="swag", rounds=2, seed=seed, engine=engine).sample(data[0][0])

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002

    before = states()
    assert (samples(1) == samples(1)).all()
    assert (samples(1) != samples(2)).any()
    assert states() == before
    assert_same_weights(body.state_dict(), kept, rtol=0, atol=0)
    np.testing.assert_equal(data, DATA)


def test_a_frozen_batch_norm_stays_frozen_while_later_ones_are_refreshed():
    class Model(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[0].eval()
            return self

    federation = coordinator(
        lambda: Model(nn.BatchNorm1d(1), nn.BatchNorm1d(1), nn.Linear(1, 2)), [([[4.0], [6.0]], [0, 1])]
    )
    draws = federation.starts([0])[0][None]
    refresh_batch_norm(Fitted(federation, draws, Cost(), []), draws)
    views = federation.network.layout.views(draws)
    assert (views["0.running_mean"].item(), views["1.running_mean"].item()) == pytest.approx((0, 5), abs=1e-3)


def test_a_finished_model_is_not_tested_on_rows_that_it_trained_on():
    with pytest.raises(feduq.FeduqError, match="Pass --test"):
        feduq.compare(net, DATA, start_from=feduq.fit(net, DATA, rounds=1), rounds=0)


def test_a_config_does_not_pass_an_own_optimiser_off_as_sgd():
    config = feduq.fit(net, DATA, rounds=1, optimizer=lambda weights: torch.optim.Adam(weights)).config
    with pytest.raises(feduq.FeduqError, match="your own optimizer"):
        feduq.fit(net, DATA, **{key: value for key, value in config.items() if key != "model"})


def test_a_model_that_ends_in_a_softmax_gets_a_warning():
    with pytest.warns(feduq.FeduqWarning, match="softmax"):
        feduq.fit(lambda: nn.Sequential(net(), nn.Softmax(1)), DATA, rounds=1)

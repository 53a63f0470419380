import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, TRAINING_METHODS, assert_same_weights, blobs, fixed, net, normed, sites

import feduq

DATA, TEST = sites(60, 90, 70), blobs(30, seed=8)
X = TEST[0]
CONSTANT = {"lr": 0.05, "lr_schedule": "constant", "swag_rounds": 2}  # so that a shorter run is a longer one's start


def test_it_hears_each_round_with_the_loss_that_the_results_hold(tmp_path):
    make, seen = fixed(lambda: net(0)), []
    settings = PLAIN_SGD | {"rounds": 3, "batch_size": 99, "on_round": seen.append, "seed": 4}
    comparison = feduq.compare(make, DATA, TEST, methods="global,swag", **settings)
    assert [(info.round, info.rounds, info.method, info.seed) for info in seen] == [
        (r, 3, "global", 4) for r in (1, 2, 3)
    ]
    x, y = (torch.tensor(np.concatenate(part)) for part in zip(*DATA, strict=True))
    assert seen[0].loss == pytest.approx(F.cross_entropy(make()(x), y).item(), rel=1e-5)
    comparison.save(tmp_path / "out")
    for run in json.loads((tmp_path / "out/results.json").read_text())["runs"]:
        assert run["rounds"] == [{"round": info.round, "loss": info.loss} for info in seen]


@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_stopping_gives_the_model_and_the_traffic_of_a_shorter_run(method):
    stopped = feduq.fit(normed, DATA, method=method, rounds=9, on_round=lambda info: info.round == 4, **CONSTANT)
    short = feduq.fit(normed, DATA, method=method, rounds=4, **CONSTANT)
    np.testing.assert_allclose(stopped.sample(X), short.sample(X), atol=1e-6)
    runs = [feduq.evaluate(predictor, TEST) for predictor in (stopped, short)]
    assert [(len(run["rounds"]), run["bytes_up"], run["bytes_down"]) for run in runs] == [
        (4, runs[1]["bytes_up"], runs[1]["bytes_down"])
    ] * 2


def test_stopping_dynamic_averaging_averages_the_workers_that_were_on_their_own():
    settings = CONSTANT | {"sync_threshold": 1e9}
    stopped = feduq.fit(net, DATA, rounds=9, on_round=lambda info: info.round == 4, **settings)
    assert_same_weights(stopped.state_dicts()[0], feduq.fit(net, DATA, rounds=4, **settings).state_dicts()[0])


@pytest.mark.parametrize("method", ["global", "global-ensemble", "local-ensemble"])
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_the_predictor_of_a_round_is_that_of_a_shorter_run_and_changes_nothing(method, engine):
    seen, settings = [], CONSTANT | {"method": method, "engine": engine, "keep_momentum": True}
    watched = feduq.fit(normed, DATA, rounds=3, on_round=lambda info: seen.append(info.predictor()), **settings)
    short, unwatched = (feduq.fit(normed, DATA, rounds=rounds, **settings) for rounds in (2, 3))
    np.testing.assert_equal(vars(watched.predict(X)), vars(unwatched.predict(X)))
    np.testing.assert_allclose(seen[1].predict(X).probabilities, short.predict(X).probabilities, atol=1e-5)
    assert seen[1].predict(X).status.tolist() == short.predict(X).status.tolist()


def test_an_info_that_was_kept_still_gives_its_own_rounds_model(tmp_path):
    seen = []
    feduq.fit(net, DATA, rounds=3, on_round=seen.append, **CONSTANT)
    seen[0].predictor(calibrate=False).save(tmp_path / "model")
    early = feduq.load(tmp_path / "model", net)
    assert early.predict(X).status is None
    assert_same_weights(early.state_dicts()[0], feduq.fit(net, DATA, rounds=1, **CONSTANT).state_dicts()[0])
    feduq.fit(net, DATA, method="local-ensemble", rounds=3, on_round=seen.append)
    with pytest.raises(feduq.FeduqError, match="only during on_round"):
        seen[-2].predictor()


@pytest.mark.parametrize(
    ("answer", "rounds"), [(np.True_, 1), (torch.tensor(True), 1), (17, 3), ("logged", 3), (None, 3)]
)
def test_only_true_stops_the_run(answer, rounds):
    assert len(feduq.evaluate(feduq.fit(net, DATA, rounds=3, on_round=lambda info: answer), TEST)["rounds"]) == rounds


def test_a_run_that_was_stopped_stays_stopped_in_its_checkpoint(tmp_path):
    stopped = feduq.fit(net, DATA, rounds=9, on_round=lambda info: info.round == 2, resume=tmp_path)
    again = feduq.fit(net, DATA, rounds=9, on_round=pytest.fail, resume=tmp_path)
    assert_same_weights(stopped.state_dicts()[0], again.state_dicts()[0], rtol=0, atol=0)


def test_an_ensemble_in_a_comparison_is_watched_whole():
    seen = []

    def watch(info):
        seen.append((info.method, len(info.predictor(calibrate=False).state_dicts())))

    feduq.compare(net, DATA, TEST, methods="global,global-ensemble", rounds=1, on_round=watch)
    assert seen == [("global", 1), ("global-ensemble", 3)]


@pytest.mark.usefixtures("rough_accounting")
def test_a_private_run_tells_no_loss_and_spends_only_the_rounds_that_it_took():
    seen = []
    predictor = feduq.fit(
        net,
        DATA,
        epsilon=4,
        rounds=8,
        local_steps=2,
        calibration_share=0,
        on_round=lambda info: seen.append(info.loss) or info.round == 2,
    )
    run = feduq.evaluate(predictor, TEST)
    assert seen == [entry["loss"] for entry in run["rounds"]] == [None, None]
    assert (run["noise"][0]["steps"], run["epsilon"] < 3) == (4, True)

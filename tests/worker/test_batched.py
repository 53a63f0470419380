import logging

import numpy as np
import pytest
import samples
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import PLAIN_SGD, assert_same_weights, coordinator, fixed, net, sites
from torch import nn
from varied_models import MODELS, Recurrent, data_for

import feduq
from feduq.models.vmap_check import for_training
from feduq.worker import batched_engine, engine_choice


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=6)
@given(
    sizes=st.lists(st.integers(3, 22), min_size=2, max_size=4),
    seed=st.integers(0, 99),
    batch_size=st.integers(4, 9),
    local=st.sampled_from([{"local_epochs": 1}, {"local_steps": 3}]),
    optimizer=st.sampled_from([{"momentum": 0}, {"lr": 0.03}, {"optimizer": "adamw", "lr": 0.002}]),
    keep_momentum=st.booleans(),
    proximal=st.sampled_from([0, 0.5]),
    method=st.sampled_from(["global", "global-ensemble", "local-ensemble", "coordinators-random", "swag"]),
)
def test_batched_equals_loop(name, sizes, local, optimizer, **common):
    common |= {
        "rounds": 2,
        "members": 2,
        "swag_steps": 3,
        "samples": 2,
        "precision": "float32",
        "calibration_share": 0,
        **local,
        **optimizer,
    }
    data = data_for(name, sizes, common["seed"])
    loop, fast = (feduq.fit(MODELS[name][1], data, engine=engine, **common) for engine in ("loop", "batched"))
    np.testing.assert_allclose(fast.sample(data[0][0]), loop.sample(data[0][0]), atol=2e-4)
    for a, b in zip(loop.state_dicts(), fast.state_dicts(), strict=True):
        # The keys' bias has no effect on attention, and Adam blows the rounding in its gradient up to whole steps.
        compared = [key for key in a if not key.endswith("in_proj_bias")]
        assert_same_weights({k: a[k] for k in compared}, {k: b[k] for k in compared}, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_padding_is_used_unless_rows_affect_each_other(name):
    network = coordinator(MODELS[name][1], data_for(name, [6], 0)).network
    assert for_training(network).pads == (name != "rows interact")


@pytest.mark.parametrize("name", MODELS)
def test_prediction_equals_the_plain_module(name):
    data = data_for(name, [9, 12], 0)
    predictor = feduq.fit(MODELS[name][1], data, method="global-ensemble", rounds=1)
    x, module = torch.tensor(data[0][0]), MODELS[name][1]().eval()
    for weights, got in zip(predictor.state_dicts(), predictor.sample(x), strict=True):
        module.load_state_dict(weights)
        np.testing.assert_allclose(got, module(x if name == "embedding" else x.float()).softmax(1).detach(), atol=1e-5)


def test_resnet9_trains_alike_on_both_engines():
    rng = np.random.default_rng(0)
    data = [(rng.integers(0, 255, (size, 8, 8, 3), np.uint8), np.arange(size) % 2) for size in (12, 20)]
    common = {"rounds": 1, "members": 2, "width": 2, "dropout": 0, "batch_size": 8, "lr": 0.01, "precision": "float32"}
    loop, fast = (feduq.fit("resnet9", data, engine=e, **common).state_dicts()[0] for e in ("loop", "batched"))
    assert_same_weights(loop, fast, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_each_worker_has_its_own_dropout_masks_at_the_right_rate(engine):
    def model():
        layer = nn.Linear(2000, 2, bias=False)
        nn.init.zeros_(layer.weight)
        return nn.Sequential(nn.Dropout(0.25), layer)

    data = [(np.ones((1, 2000)), [label]) for label in (0, 0, 1)]
    members = feduq.fit(model, data, method="local-ensemble", rounds=1, lr=1, engine=engine, **PLAIN_SGD).state_dicts()
    first, second = (weights["1.weight"][0] for weights in members[:2])
    assert first.unique().tolist() == pytest.approx([0, 0.5 / 0.75])
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.04)
    assert ((first == 0) & (second == 0)).float().mean() == pytest.approx(0.25**2, abs=0.025)


def test_the_size_of_a_chunk_changes_nothing_not_even_dropout(monkeypatch):
    def weights():
        return feduq.fit(net, sites(9, 30, 17, 30), rounds=3, batch_size=8, engine="batched").state_dicts()[0]

    together = weights()
    monkeypatch.setattr(batched_engine, "_CPU_VALUES", 1)
    assert_same_weights(weights(), together)


def test_lanes_change_nothing_and_leave_the_number_of_threads_alone(monkeypatch):
    def weights():
        data = sites(9, 30, 17, 30, 12)
        return feduq.fit(samples.normed, data, rounds=3, batch_size=8, keep_momentum=True).state_dicts()[0]

    one, threads, used, run = weights(), torch.get_num_threads(), [], batched_engine.ThreadPool.map
    monkeypatch.setattr(batched_engine, "_THREAD_VALUES", 1)
    monkeypatch.setattr(batched_engine, "thread_count", lambda: 3)
    monkeypatch.setattr(batched_engine.ThreadPool, "map", lambda *call: used.append(call) or run(*call))
    assert_same_weights(weights(), one)
    assert (len(used), torch.get_num_threads()) == (3, threads)


def test_auto_batches_two_workers_but_not_one():
    assert [coordinator(net, sites(*sizes)).settings.engine for sizes in ((9,), (9, 9))] == ["loop", "batched"]


def test_auto_trains_an_lstm_on_the_loop_and_says_why(caplog):
    data = sites(90, 90, spread=0.3)
    with caplog.at_level(logging.INFO, "feduq"):
        predictor = feduq.fit(Recurrent, data, method="global", rounds=15, optimizer="adamw", lr=0.03)
    assert "Engine: loop, since recurrent" in caplog.text
    assert feduq.evaluate(predictor, data[0])["accuracy"] > 0.9


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * min(1, self.calls / 5)


def hooked():
    model = net()
    model[0].weight.register_hook(torch.zeros_like)
    return model


def test_a_gradient_hook_is_kept():
    weights = feduq.fit(fixed(hooked), sites(9), rounds=1, weight_decay=0).state_dicts()[0]
    assert torch.equal(weights["0.weight"], fixed(hooked)()[0].weight)


def test_noise_does_not_tie_a_member_to_those_that_train_beside_it():
    model = lambda: nn.Sequential(nn.Linear(4, 8), nn.AlphaDropout(), nn.Linear(8, 3))  # noqa: E731
    two, three = (feduq.fit(model, sites(9, 20), method="global-ensemble", rounds=2, members=m) for m in (2, 3))
    assert two.config["engine"] == "batched"
    assert_same_weights(two.state_dicts()[1], three.state_dicts()[1])


@pytest.mark.parametrize(
    ("model", "more", "why"),
    [
        (lambda: Counting(4, 3), {}, "state of its own"),
        (hooked, {}, "gradient hooks"),
        (lambda: Branching(4, 3), {}, "control flow"),
        (net, {"optimizer": lambda weights: torch.optim.SGD(weights, 0.1)}, "own optimiser"),
        (net, {"loss": lambda logits, y: F.cross_entropy(logits - logits.mean(0), y, reduction="none")}, "other rows"),
    ],
)
def test_what_cannot_be_batched_falls_back_or_is_refused_with_the_reason(model, more, why):
    assert feduq.fit(model, sites(9, 9), rounds=1, **more).config["engine"] == "loop"
    with pytest.raises(feduq.FeduqError, match=why):
        feduq.fit(model, sites(9, 9), rounds=1, engine="batched", **more)


@pytest.mark.parametrize(
    ("native", "width", "expected"), [(True, 24, "bfloat16"), (True, 2, "float32"), (False, 24, "float32")]
)
def test_auto_takes_bfloat16_for_large_models_on_hardware_that_has_it(monkeypatch, native, width, expected):
    monkeypatch.setattr(engine_choice, "has_bfloat16", lambda device: native)
    data = [(np.zeros((4, 32, 32, 3), np.uint8), np.arange(4) % 2)]
    assert coordinator("resnet9", data, width=width).settings.precision == expected


@pytest.mark.filterwarnings("ignore:This hardware only emulates")
@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_bfloat16_stays_near_float32_with_batch_norm_and_padding(engine):
    data = data_for("convolution, batch norm", [11, 20], 0)
    exact, rough = (
        feduq.fit(
            MODELS["convolution, batch norm"][1],
            data,
            rounds=2,
            members=2,
            batch_size=8,
            engine=engine,
            precision=precision,
        )
        for precision in ("float32", "bfloat16")
    )
    assert 0 < np.abs(exact.sample(data[0][0]) - rough.sample(data[0][0])).max() < 0.02

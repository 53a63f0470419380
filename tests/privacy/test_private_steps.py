"""What a private step computes, and that nothing else leaves a worker."""

import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from samples import PLAIN_SGD, assert_same_weights, blobs, coordinator, fixed, images, net, normed, sites
from scipy import stats
from torch import nn

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.evaluation.weaknesses import advice_on_errors
from feduq.federation.protocol import Assignment, Noise
from feduq.secret_random import secret_normal
from feduq.statistics.profiles import InputFormat
from feduq.worker import batched_engine, dp_sgd
from feduq.worker.batch_sampling import private_work_item
from feduq.worker.layer_gradients import LayerGradients
from feduq.worker.local_workers import LocalWorkers
from feduq.worker.per_sample_gradients import PerSampleGradients, row_gradients
from feduq.worker.row_gradients import RowGradients, clipped_sum

pytestmark = pytest.mark.usefixtures("rough_accounting")
ONE_STEP = PLAIN_SGD | {"rounds": 1, "local_steps": 1, "lr": 1.0}
BOTH_ENGINES = pytest.mark.parametrize("engine", ["loop", "batched"])


def clipped(parts, clip):
    return clipped_sum([*map(RowGradients, parts)], clip)


def test_clipping_to_norm_one():
    assert clipped([torch.tensor([[0.0, 0.0]])], 1).tolist() == [0, 0]
    assert clipped([torch.tensor([[3.0]]), torch.tensor([[4.0]])], 1).tolist() == pytest.approx([0.6, 0.8])


@given(st.lists(st.floats(width=32), min_size=3, max_size=3), st.floats(1e-3, 10))
def test_no_row_moves_the_sum_by_more_than_the_clip(row, clip):
    others = torch.tensor([[1.0, -2, 3], [0.1, 0, 0]])
    change = clipped([torch.cat([others, torch.tensor([row])])], clip) - clipped([others], clip)
    assert change.norm() <= 1.001 * clip


class Twice(nn.Module):
    """A strided convolution, a layer over positions that runs twice, and one that never runs."""

    def __init__(self):
        super().__init__()
        self.convolution, self.shared = nn.Conv2d(1, 4, (3, 2), (2, 1), (1, 0)), nn.Linear(7, 7)
        self.unused, self.head = nn.Linear(2, 2), nn.Linear(112, 2, bias=False)

    def forward(self, x):
        return self.head(self.shared(self.shared(self.convolution(x)).tanh()).flatten(1))


class Viewing(Twice):
    """It cannot run channels-last."""

    def forward(self, x):
        return self.head(self.convolution(x).view(len(x), -1))


def layer_normed():
    return nn.Sequential(nn.Flatten(), nn.LayerNorm(64), nn.Linear(64, 2))


@pytest.mark.parametrize(
    ("model", "way"),
    [*((own, LayerGradients) for own in ("mlp", "cnn", "resnet9", Twice, Viewing)), (layer_normed, PerSampleGradients)],
)
def test_the_clipped_sum_is_that_of_a_loop_over_the_rows(model, way):
    more = {"dropout": 0} | ({} if model == "mlp" else {"width": 4}) if isinstance(model, str) else {}
    network = coordinator(model, [images(12)], epsilon=8, **more).network
    gradients, plain = row_gradients(network), network.copy().eval()
    network.layout.write(gradients.module, network.layout.read(plain, frozen=True))
    x, y = network.example(6), torch.arange(6) % 2
    x[5, 0, 0, 0] = torch.nan  # such a row counts as zero
    expected = 0
    for row in range(5):
        loss = F.cross_entropy(plain(x[[row]]), y[[row]])
        parts = torch.autograd.grad(loss, list(plain.parameters()), materialize_grads=True)
        flat = torch.cat([part.flatten() for part in parts])
        expected = expected + flat * min(1, 0.3 / flat.norm())
    got = clipped_sum(gradients(F.cross_entropy(gradients.module(x), y, reduction="none")), 0.3)
    assert type(gradients) is way
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-5)


def test_a_layer_that_also_runs_on_a_constant_is_not_clipped_from_its_calls():
    class Referenced(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            return self.layer(x) - 0.001 * self.layer(torch.ones(1, 4))

    gradients = LayerGradients(coordinator(Referenced, [blobs(9)]).network)
    with pytest.raises(ValueError, match="other than the rows"):
        gradients(gradients.module(torch.ones(5, 4)).sum(1))


@BOTH_ENGINES
def test_clip_alone_steps_by_the_mean_clipped_gradient_and_says_that_it_guarantees_nothing(engine):
    (x, y), make = blobs(9), fixed(lambda: net(0))
    with pytest.warns(FeduqWarning, match="guarantees nothing"):
        predictor = feduq.fit(make, [(x, y)], clip=2.0, engine=engine, **ONE_STEP)
    module, norms = make(), []
    expected = {name: weight.detach().clone() for name, weight in module.named_parameters()}
    for row, label in zip(torch.from_numpy(x), torch.from_numpy(y), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(module(row), label), list(module.parameters()))
        norms.append(float(torch.cat([gradient.flatten() for gradient in gradients]).norm()))
        for weight, gradient in zip(expected.values(), gradients, strict=True):
            weight -= gradient * min(1, 2 / norms[-1]) / 9
    assert min(norms) < 2 < max(norms)
    assert_same_weights(predictor.state_dicts()[0], expected)
    assert "epsilon" not in feduq.evaluate(predictor, (x, y))


@BOTH_ENGINES
def test_the_noise_has_the_reported_size_spares_frozen_weights_and_ignores_the_seed(engine):
    def make():
        layer = nn.Linear(5000, 2)
        nn.init.zeros_(layer.weight)
        layer.bias.requires_grad_(False).fill_(0.25)
        return layer

    data = np.zeros((40, 5000), "f"), np.arange(40) % 2  # no gradient, so the step is the noise alone
    first, second = (
        feduq.fit(make, [data], epsilon=2, clip=3.0, batch_size=8, engine=engine, **ONE_STEP) for _ in range(2)
    )
    (noise,), weights = feduq.evaluate(first, data)["noise"], first.state_dicts()[0]
    assert float(weights["weight"].std()) == pytest.approx(noise["multiplier"] * 3 / 8, rel=0.05)
    assert weights["bias"].tolist() == [0.25, 0.25]
    both = torch.stack([weights["weight"].flatten(), second.state_dicts()[0]["weight"].flatten()])
    assert abs(both.corrcoef()[0, 1]) < 0.06


def test_secret_noise_is_normal_out_to_its_tails():
    drawn = secret_normal(6 * 2**16).numpy()
    assert stats.kstest(drawn, "norm").pvalue > 1e-9
    pairs = drawn.reshape(6, 2, -1).swapaxes(0, 1).reshape(2, -1)  # each has one radius
    assert abs(np.corrcoef(pairs**2)[0, 1]) < 0.015
    assert len(np.unique(drawn)) == len(drawn)  # no block repeats another
    assert (np.abs(drawn) > 3).mean() == pytest.approx(2 * stats.norm.sf(3), rel=0.2)


@pytest.mark.parametrize("byte", [b"\x00", b"\xff"])
def test_secret_noise_is_finite_for_any_bits(monkeypatch, byte):
    def key_stream(zeros, into):
        into[: len(zeros)] = byte * len(zeros)

    cipher = SimpleNamespace(encryptor=lambda: SimpleNamespace(update_into=key_stream))
    monkeypatch.setattr("feduq.secret_random.Cipher", lambda *_: cipher)
    assert 0 < abs(float(secret_normal(1))) < 8.6


def test_workers_in_threads_take_the_steps_that_they_take_in_turn(monkeypatch):
    def weights():
        settings = {"epsilon": 8, "rounds": 2, "batch_size": 30, "dropout": 0, "calibration_share": 0, "engine": "loop"}
        return feduq.fit("mlp", [blobs(30, seed=seed) for seed in range(5)], **settings).state_dicts()[0]

    monkeypatch.setattr(dp_sgd, "add_secret_noise", torch.Tensor.add_)
    in_turn, used, run = weights(), [], dp_sgd.ThreadPool.map
    monkeypatch.setattr(dp_sgd, "_THREAD_PRODUCTS", 0)
    monkeypatch.setattr(dp_sgd, "thread_count", lambda: 3)
    monkeypatch.setattr(dp_sgd.ThreadPool, "map", lambda *call: used.append(call) or run(*call))
    torch.testing.assert_close(weights(), in_turn)
    assert len(used) == 2


@BOTH_ENGINES
def test_the_order_and_the_grouping_of_the_replies_tell_nothing_of_the_samples_sizes(monkeypatch, engine):
    replies, train = [], LocalWorkers.train

    def noted(*call):
        replies.append([reply.assignments for reply in train(*call)])
        return train(*call)

    monkeypatch.setattr(dp_sgd, "_THREAD_PRODUCTS", 0)
    monkeypatch.setattr(dp_sgd, "thread_count", lambda: 2)
    monkeypatch.setattr(batched_engine, "_CPU_VALUES", 2 * (20 * 7 + 3 * 15))  # two workers of the average size
    monkeypatch.setattr(LocalWorkers, "train", noted)
    feduq.fit("linear", sites(*[60] * 6), epsilon=8, rounds=5, batch_size=20, calibration_share=0, engine=engine)
    assert len(replies[0]) > 1
    assert replies == [replies[0]] * 5


def test_a_step_takes_each_row_by_its_own_lot():
    plan = type("Plan", (), {"noise": Noise(0.2, 1.0, 1), "steps": 5000})
    task = private_work_item(plan, Assignment("a", 0, 0), None, None, np.arange(50), 50)
    assert (task.batch_sizes.mean(), task.batch_sizes.var()) == pytest.approx((10, 8), rel=0.15)
    assert np.bincount(task.rows) == pytest.approx([1000] * 50, rel=0.2)


def test_only_weights_and_the_public_outline_leave_a_worker(monkeypatch, tmp_path):
    said, losses, measure, train = [], [], LocalWorkers.replies, LocalWorkers.train
    monkeypatch.setattr(LocalWorkers, "replies", lambda *a: said.extend(found := list(measure(*a))) or found)
    monkeypatch.setattr(LocalWorkers, "train", lambda *a: (losses.append(r.loss) or r for r in train(*a)))
    x, y = images(60)
    data = {"a": (x[:20], 1 - y[:20]), "b": (x[20:], y[20:])}
    feduq.fit("cnn", data, epsilon=8, width=4, rounds=2, method="swag", swag_steps=2, calibration_share=0).save(
        tmp_path / "model"
    )
    assert said == [
        (name, (InputFormat(rows, "image", (1, 8, 8), "uint8", False), [0, 1])) for name, rows in (("a", 20), ("b", 40))
    ]
    assert torch.cat(losses).tolist() == [0] * 6
    predictor = feduq.load(tmp_path / "model")
    assert any(isinstance(layer, nn.GroupNorm) for layer in predictor._model.network.module)
    assert predictor.predict(x).status is None
    assert "distance" not in predictor.predict(x).scores


def test_an_embedding_with_padding_trains_and_leaves_the_root_logger_alone():
    code = """
import logging, numpy as np, feduq
from torch import nn
x = np.arange(60).reshape(20, 3) % 5
make = lambda: nn.Sequential(nn.Embedding(5, 4, padding_idx=0), nn.Flatten(), nn.Linear(12, 2))
weights = feduq.fit(make, [(x, x[:, 0] > 2)], clip=1.0, rounds=2).state_dicts()[0]["0.weight"]
print(weights[0].tolist(), logging.root.handlers)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == f"{[0.0] * 4} []\n"


def test_a_private_model_learns():
    assert feduq.evaluate(feduq.fit("auto", sites(900, 900), epsilon=3), blobs(300, seed=9))["accuracy"] > 0.9


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)
        self.register_buffer("seen", torch.zeros(4))

    def forward(self, x):
        self.seen += x.detach().sum(0) * self.training
        return self.layer(x)


class Mixing(nn.Sequential):
    def forward(self, x):
        return super().forward(x + x.mean(0))


class MixingAtTimes(nn.Sequential):
    def forward(self, x):
        return super().forward(x + x.mean(0) if len(x) > 8 and random.random() < 0.2 else x)


class RunningMean(nn.Sequential):
    mean = 0.0

    def forward(self, x):
        centred, self.mean = x - self.mean, 0.999 * self.mean + 0.001 * x.mean(0)
        return super().forward(centred)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        (lambda: MixingAtTimes(nn.Linear(4, 3)), {}, "depends on other rows"),
        (lambda: RunningMean(nn.Linear(4, 3)), {}, "depends on other rows"),
        (normed, {}, "Use GroupNorm"),
        (lambda: Mixing(nn.Linear(4, 3)), {}, "differs from its gradient alone"),
        (Remembering, {}, "stores something of its input"),
        (net, {"loss": lambda outputs, y: outputs.softmax(0)[:, 0]}, "cannot be clipped"),
        (net, {"method": "laplace"}, "without noise"),
        (net, {"class_weight": "balanced"}, "classes' counts"),
        (lambda: nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 3)), {"engine": "batched"}, "model of linear layers"),
        (lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2, nn.Linear(4, 3)), {"engine": "batched"}, "run once on each row"),
        (net, {"task": "regression"}, "--schema"),
        (net, {"epsilon": None, "delta": 1e-6}, "Pass epsilon too"),
    ],
)
def test_what_would_break_the_guarantee_is_refused(model, settings, message):
    with pytest.raises(FeduqError, match=message):
        feduq.fit(model, sites(30, 30), **{"epsilon": 1} | settings)


def test_advice_fits_a_private_job(tmp_path):
    job = {"epsilon": 8, "rounds": 1, "resume": tmp_path}
    model = feduq.fit("linear", sites(60, 60), **job)
    assert "max_error" not in advice_on_errors(feduq.evaluate(model, blobs(50)))
    with pytest.raises(FeduqError, match="a new one spends ε again"):
        feduq.fit("linear", sites(60, 60), samples=5, **job)

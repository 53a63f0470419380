import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed, net, normed, sites
from torch import nn

import feduq
from feduq.federation.protocol import Assignment, TrainReply
from feduq.federation.round_average import Averaging, RoundAverage
from feduq.models.weight_layout import State

engines = pytest.mark.parametrize("engine", ["loop", "batched"])
smooth = fixed(lambda: net(dropout=0))


def stepped(x, y, weights=None, lr=0.5):
    model = smooth()
    losses = F.cross_entropy(model(torch.tensor(x)), torch.tensor(y), reduction="none")
    (losses * (1 if weights is None else torch.tensor(weights))).mean().backward()
    return {name: (weight - lr * weight.grad).detach() for name, weight in model.named_parameters()}


def one_step(data, **settings):
    return feduq.fit(smooth, data, rounds=1, batch_size=99, lr=0.5, **PLAIN_SGD, **settings).state_dicts()[0]


@engines
def test_one_full_batch_step_at_unequal_workers_equals_one_pooled_step(engine):
    data = sites(5, 12, 40)
    assert_same_weights(one_step(data, engine=engine), stepped(*map(np.concatenate, zip(*data, strict=True))))


def test_the_pooled_baseline_takes_that_step_too():
    data = sites(5, 12, 40)
    assert_same_weights(one_step(data, method="pooled"), stepped(*map(np.concatenate, zip(*data, strict=True))))


@pytest.mark.parametrize(
    "work", [{"local_steps": 1}, {"local_steps": 3}, {"local_epochs": 2}, {"local_epochs": 1, "participation": 0.5}]
)
def test_the_pooled_baseline_sees_as_many_rows_as_the_workers(work):
    def rows(method):
        seen = []

        def model():
            layers = smooth()
            layers.register_forward_pre_hook(lambda self, given: seen.append(len(given[0])))
            return layers

        feduq.fit(model, sites(44, 44, 44, 44), method=method, rounds=3, **work, **settings)
        return sum(size for size in seen if size % 11 == 0)  # other sizes only probe the model

    settings = {"batch_size": 11, "engine": "loop", "calibration_share": 0}
    assert rows("pooled") == rows("global") >= 3 * 44


def test_a_warmup_that_fills_the_run_is_warned_of():
    with pytest.warns(feduq.FeduqWarning, match="warmup of 10 rounds fills the run"):
        feduq.fit(smooth, sites(20, 20), rounds=3, warmup=10)


def test_equal_weighting_takes_the_plain_mean():
    data = sites(5, 40)
    a, b = (stepped(x, y) for x, y in data)
    assert_same_weights(one_step(data, weighting="equal"), {name: (a[name] + b[name]) / 2 for name in a})


@engines
def test_balanced_class_weights_come_from_all_workers(engine):
    x, y = blobs(12)[0], np.array([0] * 8 + [1] * 3 + [2])
    got = one_step([(x[:5], y[:5]), (x[5:], y[5:])], class_weight="balanced", engine=engine)
    assert_same_weights(got, stepped(x, y, np.float32([12 / 24, 12 / 9, 12 / 3])[y]))


@engines
def test_running_means_are_weighted_by_size(engine):
    data = [(np.full((rows, 1), value), np.arange(rows) % 2) for rows, value in ((4, 0.0), (12, 4.0))]
    model = lambda: nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 2))  # noqa: E731
    assert feduq.fit(model, data, rounds=1, engine=engine, **PLAIN_SGD).state_dicts()[0]["0.running_mean"] == 3


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.body, self.twin = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4), nn.Linear(4, 4)
        self.twin.weight = self.body.weight
        self.rest = normed()
        self.register_buffer("large", torch.tensor([2**60 + 1]))
        self.register_buffer("flags", torch.tensor([True, False]))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("constant", torch.rand(4))

    def forward(self, x):
        return self.rest(self.twin(self.body(self.frozen(x) * self.constant).relu()))


@engines
@pytest.mark.parametrize("method", ["global", "swag", "coordinators-random", "local-ensemble"])
def test_frozen_weights_and_constant_buffers_stay_bit_identical_and_tied_weights_tied(engine, method):
    before = fixed(Odd)().state_dict()
    predictor = feduq.fit(fixed(Odd), sites(7, 20, 33), method=method, rounds=2, weight_decay=0.1, engine=engine)
    weights = predictor._model.posterior.weights
    for after in [*predictor.state_dicts(), predictor._model.network.state_dict(weights[-1])]:
        for name in ("frozen.weight", "frozen.bias", "large", "flags", "mask", "constant"):
            torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
        assert torch.equal(after["body.weight"], after["twin.weight"])
        assert not torch.equal(after["body.weight"], before["body.weight"])
        assert after["rest.1.num_batches_tracked"].dtype == torch.int64


def test_a_worker_without_rows_is_skipped_with_a_warning():
    (x, y), other = sites(20, 30)
    with pytest.warns(feduq.FeduqWarning, match="no rows: empty"):
        got = one_step({"a": (x, y), "b": other, "empty": (x[:0], y[:0])})
    assert_same_weights(got, one_step([(x, y), other]))


@engines
def test_a_worker_that_returns_nan_is_named_and_left_out(engine):
    def loss(logits, y):
        return F.cross_entropy(logits, y, reduction="none") * torch.where(y == 2, torch.nan, 1.0)

    (x, y), bad = blobs(20, classes=2), blobs(9)
    with pytest.warns(feduq.FeduqWarning, match="bad returned NaN"):
        got = one_step({"good": (x, y), "bad": bad}, loss=loss, engine=engine)
    assert_same_weights(got, stepped(x, y))


@engines
@pytest.mark.parametrize("lr", [1e4, 1e30])
def test_divergence_everywhere_suggests_a_lower_rate(engine, lr):
    with pytest.raises(feduq.FeduqError, match="lower learning rate"):
        feduq.fit("mlp", sites(60, 60), rounds=5, lr=lr, engine=engine)


def test_the_variance_of_a_mean_takes_squared_weights():
    start = State(torch.zeros(1), torch.zeros(0, dtype=torch.int64))
    average = RoundAverage({0: start}, Averaging({"a": 1.0, "b": 3.0}, 0))
    uploads = State(torch.tensor([[4.0], [8.0]]), torch.zeros(2, 0, dtype=torch.int64))
    average.add(
        TrainReply(
            (Assignment("a", 0, 0), Assignment("b", 0, 0)), torch.zeros(2), uploads, torch.tensor([[16.0], [32.0]])
        )
    )
    assert average.member(0).floats == 7
    assert average.variance() == pytest.approx(16 / 16 + 32 * 9 / 16)

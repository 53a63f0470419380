import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed, net, normed, sites
from torch import nn

import feduq
from feduq import FeduqError
from feduq.seeds import stream
from feduq.worker.local_workers import LocalWorkers

FULL_BATCH = PLAIN_SGD | {"rounds": 25, "local_steps": 1, "batch_size": 99, "lr": 0.2}
LINEAR = fixed(lambda: nn.Linear(4, 3, bias=False))


def slow_protocol(data, threshold):
    """The final weights, and the numbers of uploads and downloads."""
    reference, count = LINEAR().weight.detach(), len(data)
    own, violations, up, down = [reference] * count, 0, 0, count

    def mean(chosen):
        return sum(len(data[i][1]) * own[i] for i in chosen) / sum(len(data[i][1]) for i in chosen)

    def far(weights):
        return (weights - reference).square().sum() > threshold

    for round_ in range(25):
        for i, (x, y) in enumerate(data):
            weights = own[i].clone().requires_grad_()
            F.cross_entropy(torch.from_numpy(x) @ weights.T, torch.from_numpy(y)).backward()
            own[i] = own[i] - 0.2 * weights.grad
        if round_ == 24:
            break
        chosen, rest = ([i for i in range(count) if far(own[i]) == side] for side in (True, False))
        rest, violations = (
            [rest[i] for i in stream(0, "balance", 0, round_).permutation(len(rest))],
            violations + len(chosen),
        )
        while chosen and rest and (violations >= count or far(mean(chosen))):
            chosen, rest = chosen + rest[: len(chosen)], rest[len(chosen) :]
        if chosen:
            average = mean(chosen)
            own = [average if i in chosen else weights for i, weights in enumerate(own)]
            reference, violations = (reference, violations) if rest else (average, 0)
        up, down = up + len(chosen), down + len(chosen)
    return mean(range(count)), up + count, down


@pytest.mark.parametrize("engine", ["loop", "batched"])
@pytest.mark.parametrize("threshold", [0.01, 0.05, 0.3, 1e9])
def test_weights_and_traffic_are_those_of_a_slow_loop(threshold, engine):
    data = [(x[y != seed % 3], y[y != seed % 3]) for seed in range(7) for x, y in [blobs(15 + 3 * seed, seed=seed)]]
    predictor = feduq.fit(LINEAR, data, sync_threshold=threshold, engine=engine, **FULL_BATCH)
    weights, up, down = slow_protocol(data, threshold)
    run = feduq.evaluate(predictor, blobs(9))
    assert_same_weights(predictor.state_dicts()[0], {"weight": weights})
    assert (run["bytes_up"], run["bytes_down"]) == (48 * up, 48 * down)


@pytest.mark.parametrize("method", ["global-ensemble", "coordinators-fixed", "local-ensemble", "swag", "pooled"])
def test_a_threshold_of_zero_averages_every_round(method):
    settings = {"method": method, "rounds": 3, "members": 2, "keep_momentum": True}
    always, zero = (feduq.fit(normed, sites(30, 40, 50), sync_threshold=t, **settings) for t in (None, 0))
    np.testing.assert_allclose(zero.sample(blobs(9)[0]), always.sample(blobs(9)[0]), atol=1e-5)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    settings, train = {"sync_threshold": 0.3, "rounds": 12, "keep_momentum": True}, LocalWorkers.train

    def dying(self, request):
        if request.round == 7:
            raise KeyboardInterrupt
        return train(self, request)

    with monkeypatch.context() as patch:
        patch.setattr(LocalWorkers, "train", dying)
        patch.setattr("feduq.checkpoints.runs._INTERVAL", 0)
        patch.setattr("feduq.checkpoints.runs._PATIENCE", 0)
        with pytest.raises(KeyboardInterrupt):
            feduq.fit(normed, sites(30, 40, 90, 60), resume=tmp_path, **settings)
    resumed, whole = (feduq.fit(normed, sites(30, 40, 90, 60), resume=at, **settings) for at in (tmp_path, None))
    assert_same_weights(resumed.state_dicts()[0], whole.state_dicts()[0], rtol=0, atol=0)
    assert resumed._model.record.cost.bytes_up == whole._model.record.cost.bytes_up


@pytest.mark.parametrize(
    "settings", [{"aggregator": "median"}, {"participation": 0.5}, {"method": "rotating-ensemble"}]
)
def test_what_cannot_follow_a_threshold_is_refused(settings):
    with pytest.raises(FeduqError, match="sync_threshold"):
        feduq.fit(net, sites(20, 20), sync_threshold=1, **settings)

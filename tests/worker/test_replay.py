import numpy as np
import pytest
import torch
from samples import sites
from torch import nn
from varied_models import MODELS, data_for

import feduq
from feduq.worker import batched_step
from feduq.worker.replay import Replayed


def frozen_first():
    first = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 5)).requires_grad_(False)
    return nn.Sequential(first, nn.Dropout(0.3), nn.Linear(5, 3))


NOISY = {"frozen, dropout": frozen_first, "torch's noise": lambda: nn.Sequential(nn.AlphaDropout(), nn.Linear(6, 3))}


@pytest.mark.filterwarnings("ignore:.*stand out")
@pytest.mark.parametrize("name", [name for name in (*MODELS, *NOISY) if name != "functional"])  # that one is not pure
def test_replayed_steps_give_the_same_bits(name, monkeypatch):
    def weights():
        data, model = data_for(name if name in MODELS else "mlp", [7, 22, 12], 0), NOISY.get(name) or MODELS[name][1]
        settings = {"rounds": 3, "batch_size": 4, "class_weight": "balanced", "calibration_share": 0}
        return feduq.fit(model, data, method="global-ensemble", members=2, engine="batched", **settings).state_dicts()

    passes, run = [], batched_step.Stacked.__call__
    monkeypatch.setattr(batched_step.Stacked, "__call__", lambda *call, **more: passes.append(1) or run(*call, **more))
    replayed, recorded = weights(), len(passes)
    monkeypatch.setattr(batched_step, "_REPLAYED_VALUES", 0)
    torch.testing.assert_close(replayed, weights(), rtol=0, atol=0)
    assert len(passes) - recorded >= recorded + 12  # the last two rounds, at least, ran no module


def test_a_replay_follows_views_and_changes_in_place():
    calls = []

    def function(draw, matrix, total):
        calls.append(1)
        total[1:].add_(matrix.T[1] * draw(2))
        return [matrix[1:].sum(0), None]

    replayed, total, rows = Replayed(function), torch.zeros(3), torch.arange(12.0).view(6, 2)
    for at, factor in ((0, 1.0), (2, 10.0), (4, 100.0)):
        result = replayed(lambda count, factor=factor: torch.full((count,), factor), rows[at : at + 2], total)
    assert (result[0].tolist(), result[1], len(calls)) == ([10, 11], None, 1)
    assert total.tolist() == [0, 1 + 50 + 900, 3 + 70 + 1100]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * float(x.sum()),
        lambda x: x[x > 0][-1] + 1,
        lambda x: torch.tensor([1.0, 2.0]).add_(x),
        lambda x: x.clone().unsqueeze_(0).sum(1),
        lambda x: (x + 1).view(torch.int32) + 1,
    ],
)
def test_what_a_replay_would_get_wrong_is_called_again(function):
    replayed = Replayed(lambda _, x: [function(x)])
    for x in torch.arange(6.0).view(3, 2):
        assert replayed(None, x)[0].equal(function(x))


def test_the_model_sees_what_on_round_changes():
    gain = [1.0]

    class Gated(nn.Linear):
        def forward(self, x):
            return super().forward(x) * gain[0]

    def weights(rounds):
        gain[0], plain = 1.0, {"momentum": 0, "weight_decay": 0, "lr_schedule": "constant", "lr": 0.1}
        closes = lambda info: gain.__setitem__(0, 0.0)  # noqa: E731
        fitted = feduq.fit(
            lambda: Gated(4, 3), sites(9, 9), rounds=rounds, on_round=closes, calibration_share=0, **plain
        )
        return fitted.state_dicts()[0]["weight"]

    np.testing.assert_array_equal(weights(3), weights(1))

import numpy as np
import pytest
import torch

import feduq
from feduq.federation.early_stopping import best_members, best_round, exploded, keep_best
from feduq.inference.predictor import unwrap
from feduq.models.weight_layout import State
from feduq.statistics.held_out import HeldOutLoss
from feduq.worker.local_workers import LocalWorkers

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


@pytest.mark.parametrize(
    ("losses", "kept", "ended"),
    [
        ([5, 4, 3, 2, 1, 0.5], 6, 6),
        ([5, 4, 3, 3.3, 3.6, 4], 3, 6),
        ([5, 4, 3, 3.01, 3.01, 3.01], 6, 6),
        ([3, 4, 5, 1, 1, 1], 1, 3),
        ([3, 4, 5, 1, 1, 1, 1, 1], 8, 8),
        ([3, 2, np.nan, 9, 9, 9], 2, 4),
    ],
)
def test_the_best_round_is_kept_and_a_later_one_wins_a_tie(losses, kept, ended):
    notes = {}
    for done, loss in enumerate(losses, 1):
        members = {0: State(torch.tensor([float(done)]), torch.tensor([done]))}
        if keep_best(members, torch.tensor([float(loss)]), done, len(losses), notes):
            break
    assert (best_round(notes), done) == (kept, ended)
    assert best_members(members, notes)[0].floats.item() == kept


def noisy(rows):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 30))
    return x, x[:, 0] + 1.5 * rng.normal(size=rows)


LONG = {"workers": 2, "rounds": 40, "local_steps": 6, "hidden": 64, "dropout": 0, "optimizer": "adamw", "lr": 0.005}


def test_stopping_early_beats_the_last_round_where_a_model_overfits_also_after_a_break(tmp_path):
    x, y = noisy(2400)
    train, errors = (x[:400], y[:400]), {}
    for stops in (False, True):
        model = feduq.fit("mlp", train, early_stopping=stops, **LONG)
        errors[stops] = np.mean((model.predict(x[400:]).mean - y[400:]) ** 2)
    assert errors[True] < 0.95 * errors[False]
    best = unwrap(model).record.remarks["best_round"]

    def breaking(info):
        if info.round == best + 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        feduq.fit("mlp", train, early_stopping=True, resume=tmp_path / "run", on_round=breaking, **LONG)
    resumed = feduq.fit("mlp", train, early_stopping=True, resume=tmp_path / "run", **LONG)
    assert (resumed.predict(x[:20]).mean == model.predict(x[:20]).mean).all()


@pytest.mark.parametrize(("settings", "stops"), [({}, True), ({"rounds": 2}, False), ({"calibration_share": 0}, False)])
def test_it_is_on_where_the_length_is_open_and_rows_are_held_out(settings, stops):
    model = feduq.fit("linear", noisy(40), workers=2, method="global", **settings)
    assert model.config["early_stopping"] is stops


def test_a_loss_that_explodes_for_good_is_told_from_noise_and_from_a_spike():
    falling = np.exp(-np.arange(100) / 10) + np.random.default_rng(0).normal(0, 0.05, 100)
    spike, lost = falling.copy(), falling.copy()
    spike[50:53], lost[50:53], lost[53:] = 40, 40, 0.9
    assert [exploded(own.tolist()) for own in (falling, spike, lost)] == [False, False, True]


def test_a_round_does_not_seem_best_because_a_site_is_absent_from_its_loss(monkeypatch):
    train, settings = noisy(200), {"workers": 2, "rounds": 8, "early_stopping": True}
    expected = unwrap(feduq.fit("linear", train, **settings)).record.remarks["best_round"]
    replies, absent = LocalWorkers.replies, {}

    def missing_once(self, query, setup):
        found = list(replies(self, query, setup))
        if isinstance(query, HeldOutLoss) and not absent:
            absent[found.pop(0)[0]] = 1
        return iter(found)

    monkeypatch.setattr(LocalWorkers, "replies", missing_once)
    monkeypatch.setattr(LocalWorkers, "remarks", property(lambda _: {"absent": dict(absent)}))
    assert unwrap(feduq.fit("linear", train, **settings)).record.remarks["best_round"] == expected > 1

import io
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from samples import blobs, coordinator, images, net, patients, sites
from torch import nn
from torch.utils.data import StackDataset

import feduq
from feduq.data.holdout import SCALING, THRESHOLDS, TRAINING
from feduq.worker.local_workers import LocalWorkers


def rare(rows, seed):
    rng = np.random.default_rng(seed)
    y = (rng.random(rows) < 0.03).astype(int)
    return rng.standard_normal((rows, 3)) + 0.6 * y[:, None], y


@pytest.mark.parametrize(("by", "low", "high"), [("class", 0.86, 0.95), ("overall", 0, 0.2)])
def test_only_thresholds_by_class_cover_a_rare_class(by, low, high):
    settings = {"methods": "global", "partition": "dirichlet:0.3", "rounds": 3, "batch_size": 256, "repeats": 4}
    runs = feduq.compare("linear", rare(20_000, 0), rare(20_000, 1), coverage_by=by, **settings).runs
    assert low <= np.mean([run["classes"]["1"]["coverage"] for run in runs]) <= high
    assert np.mean([run["coverage"] for run in runs]) == pytest.approx(0.9, abs=0.015)
    assert np.mean([run["status"]["unfamiliar"]["share"] for run in runs]) == pytest.approx(0.05, abs=0.012)


def test_intervals_cover_though_the_noise_is_not_gaussian():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12_000, 2))
    y = 50 + 9 * x[:, 0] + 4 * rng.exponential(size=len(x))
    predictor = feduq.fit("linear", (x[:8000], y[:8000]), rounds=5, coverage=0.8, calibration_share=0.4)
    p = predictor.predict(x[8000:])
    assert ((p.lower <= y[8000:]) & (y[8000:] <= p.upper)).mean() == pytest.approx(0.8, abs=0.03)
    assert set(p.status) == {"ok", "unfamiliar"}


def test_too_few_rows_give_a_warning_before_training_and_the_class_is_in_every_set(monkeypatch):
    x, y = blobs(900)
    y[np.flatnonzero(y == 2)[12:]] = 0
    train, seen = LocalWorkers.train, []
    with warnings.catch_warnings(record=True, action="always") as caught:
        monkeypatch.setattr(LocalWorkers, "train", lambda *call: seen.append(len(caught)) or train(*call))
        predictor = feduq.fit(net, (x, y), rounds=2, method="global")
    assert "each class needs 9 rows to set the threshold (which takes about 54 in" in str(caught[seen[0] - 1].message)
    assert predictor.predict(x).sets[:, 2].all()


def test_without_calibration_there_are_no_decisions_but_a_distance():
    p = feduq.fit(net, sites(40), rounds=1, calibration_share=0).predict(blobs(5)[0])
    assert (p.sets, p.status, p.scores["distance"].shape) == (None, None, (5,))


@pytest.mark.parametrize(("rows", "classes", "share"), [(60_000, 3, 0.05), (6000, 3, 0.15), (300, 3, 0.25)])
def test_the_share_follows_the_need(rows, classes, share):
    made = coordinator("linear", blobs(rows, classes), calibration_share=None, method="global")
    assert made.settings.calibration_share == share


def test_a_group_is_held_out_whole_at_every_worker():
    frames = [patients(120, seed).assign(person=np.arange(120) % 40) for seed in (0, 1)]
    pool = coordinator(
        "linear", frames, target="outcome", group="person", calibration_share=0.4
    ).workers._prepared.encoded
    parts = [set(pool.places(None, use) % 40) for use in (TRAINING, SCALING, THRESHOLDS)]
    assert all(parts)
    assert sum(map(len, parts)) == 40


def test_a_category_or_a_gap_that_training_never_saw_is_unfamiliar():
    predictor, rows = feduq.fit("linear", [patients(900)], target="outcome", rounds=3), patients(40, 1)
    assert (predictor.predict(rows).status == "unfamiliar").mean() < 0.3
    for changed, said in ((rows.assign(smoker="pipe"), '"pipe" is'), (rows.assign(age=None), "the cell is empty.*,")):
        with pytest.warns(feduq.FeduqWarning, match=f"{said} unlike any value"):
            assert (predictor.predict(changed).status == "unfamiliar").all()
    with pytest.warns(feduq.FeduqWarning, match='"weight" lies far'):
        predictor.predict(rows.assign(weight=rows["weight"] * 2.2))
    with pytest.raises(feduq.FeduqError, match='uses "age"'):
        feduq.fit("linear", [patients(900)], start_from=predictor, ignore="age")


def test_few_groups_give_a_warning_however_many_rows_they_have():
    with pytest.warns(feduq.FeduqWarning, match="Too few groups"):
        feduq.fit("linear", [patients(2000).assign(ward=np.arange(2000) % 8)], target="outcome", group="ward", rounds=1)


def test_an_absurd_row_is_unfamiliar_in_the_csv(cli, tmp_path):
    patients(900).to_csv(tmp_path / "t.csv", index=False)
    pd.concat([patients(60, 1), patients(1).assign(age=500), patients(1).assign(weight=7500)]).to_csv(
        tmp_path / "new.csv"
    )
    assert cli("fit --train t.csv --target outcome --workers 3 --out model")[0] == 0
    table = pd.read_csv(io.StringIO(cli("predict model new.csv")[1]))
    assert table["status"].tolist()[-2:] == ["unfamiliar"] * 2
    ok = table[table["status"] == "ok"]
    assert len(ok) > 40
    assert (ok["set"] == ok["prediction"]).all()


DATA = sites(200, 200, spread=2)


@pytest.mark.parametrize("method", ["global", "laplace", "swag-rounds", "mc-dropout"])
def test_a_saved_model_brings_its_held_out_split(tmp_path, method):
    settings = {"swag_rounds": 3, "swag_lr": 0.01, "local_epochs": 1, "seed": 4}
    feduq.fit(net, DATA, rounds=3, calibration_share=0.3, **settings).save(tmp_path / "model")
    with warnings.catch_warnings(action="error"):
        added = feduq.fit(net, DATA, start_from=tmp_path / "model", rounds=0, method=method, **settings)
    direct = feduq.fit(net, DATA, rounds=3, calibration_share=0.3, method=method, **settings)
    np.testing.assert_equal(vars(added.predict(DATA[0][0])), vars(direct.predict(DATA[0][0])))


def fitted_by_place():
    """The items of a Dataset draw their lots by their place, and not by their content."""
    return feduq.fit(net, [StackDataset(*map(torch.tensor, own)) for own in DATA], rounds=1)


@pytest.mark.parametrize(
    ("start", "data", "why"),
    [
        (lambda: net().state_dict(), DATA, "cannot know"),
        (lambda: feduq.fit(net, DATA, rounds=1, calibration_share=0), DATA, "held no rows out"),
        (fitted_by_place, [(x[::-1], y[::-1]) for x, y in DATA], "not trained on the same rows"),
        (fitted_by_place, [(x + 1, y) for x, y in DATA], "not trained on the same rows"),
        (lambda: feduq.fit(net, DATA, rounds=0, start_from=net().state_dict()), DATA, "cannot know"),
    ],
)
def test_where_the_weights_may_have_seen_the_held_out_rows_the_user_is_told(start, data, why):
    with warnings.catch_warnings(action="ignore"):
        first = start()
    with pytest.warns(feduq.FeduqWarning, match=f"never saw.*{why}"):
        assert feduq.fit(net, data, start_from=first, rounds=0).predict(DATA[0][0]).status is not None


def test_a_larger_share_than_the_model_held_out_is_doubted():
    first = feduq.fit(net, DATA, rounds=1, calibration_share=0.2)
    with pytest.warns(feduq.FeduqWarning, match="never saw.*share of only 0.2"):
        feduq.fit(net, DATA, start_from=first, rounds=0, calibration_share=0.3)


class Headless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.last = nn.Conv2d(1, 6, 3), nn.Conv2d(6, 2, 1)

    def forward(self, x):
        return self.last(F.relu(self.body(x))).mean((2, 3))


def test_head_names_a_last_layer_that_cannot_be_found():
    with pytest.warns(feduq.FeduqWarning, match="Name a layer with head"):
        feduq.fit(Headless, [images(40)], rounds=1)
    named = feduq.fit(Headless, [images(40)], rounds=1, head="last", method="global")
    assert named._model.calibrated.distance.means.shape == (2, 6)
    with pytest.raises(feduq.FeduqError, match='Did you mean "last"'):
        feduq.fit(Headless, [images(40)], rounds=1, head="lsat")
    with pytest.raises(feduq.FeduqError, match=r"laplace cannot run.*nn\.Linear"):
        feduq.fit(Headless, [images(40)], rounds=1, head="last", method="laplace")


def test_the_figures_of_decisions_match_the_predictions():
    (x, y), predictor = blobs(300, seed=8, spread=2), feduq.fit(net, DATA, rounds=3)
    run, p = feduq.evaluate(predictor, (x, y), {"far": -9 * x}), predictor.predict(x)
    assert run["coverage"] == p.sets[np.arange(300), y].mean()
    assert run["classes"]["1"]["coverage"] == p.sets[y == 1, 1].mean()
    assert run["set_size"] == p.sets.sum() / 300
    assert run["status"]["ok"] == {
        "share": (p.status == "ok").mean(),
        "accuracy": (p.labels == y)[p.status == "ok"].mean(),
    }
    assert run["unfamiliar"]["far"] == (predictor.predict(-9 * x).status == "unfamiliar").mean()
    assert run["ece_uncalibrated"] == pytest.approx(feduq.metrics.ece(predictor.sample(x).mean(0), y))
    assert run["calibration_bytes"] > 0

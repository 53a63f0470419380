from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import feduq
from feduq.calibration.conformal import Histogram
from feduq.calibration.unit_weights import ONE
from feduq.data.holdout import HELD_OUT, fold
from feduq.federation.protocol import Workers
from feduq.inference.predictor import unwrap
from feduq.models.posterior import Sampler
from feduq.statistics.held_out import ScoreHistograms
from feduq.worker.local_workers import LocalWorkers

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SMALL = {"target": "y", "workers": 3, "hidden": 16, "rounds": 6}


def table(rows, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(rows, 4)), columns=list("abcd"))
    return frame.assign(y=np.where(frame.a + rng.normal(size=rows) > 0, "yes", "no"))


@pytest.fixture
def watched(monkeypatch):
    """Fit a cross-ensemble, and keep the encoded rows, the rows that each member trained on, and the scores."""
    seen = {"trained": {}}
    work_item, total = LocalWorkers._work_item, Workers.total

    def noting_rows(self, request, assignment, prepared):
        item = work_item(self, request, assignment, prepared)
        seen["trained"].setdefault(assignment.member, set()).update(item.rows.tolist())
        seen["encoded"] = prepared.encoded
        return item

    def noting_scores(self, statistic, setup=None):
        reply = total(self, statistic, setup)
        if isinstance(statistic, ScoreHistograms):
            seen["scores"] = statistic.scaling, reply.scores
        return reply

    monkeypatch.setattr(LocalWorkers, "_work_item", noting_rows)
    monkeypatch.setattr(Workers, "total", noting_scores)
    return unwrap(feduq.fit("mlp", table(300), coverage_by="overall", **SMALL)), seen


def test_each_row_trains_all_members_but_one_which_scores_it(watched):
    model, seen = watched
    encoded, (scaling, counted), scores = seen["encoded"], seen["scores"], []
    for member in range(5):
        unseen = np.array(sorted(set(range(300)) - seen["trained"][member]))
        assert unseen.tolist() == encoded.places(None, HELD_OUT, fold(member, 5)).tolist()
        x, y = encoded.batch(unseen)
        samples = model.network.link(Sampler(model.network, model.posterior)(x)[member][None])
        scores.append(model.schema.task.conformal_scores(samples, y, scaling))
    assert len(torch.cat(scores)) == 300
    (tally,) = counted.tallies()
    assert np.abs(Histogram.of(torch.cat(scores)).by_group()[0] - tally.bins.repeat(tally.weights // ONE)).max() <= 1


def test_a_model_that_learns_its_rows_by_heart_still_covers_new_ones():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2300, 30)), rng.integers(0, 2, 2300)
    model = feduq.fit("mlp", (x[:300], y[:300]), workers=2, rounds=15, local_steps=10, hidden=64, dropout=0)
    assert (model.sample(x[:300]).mean(0).argmax(1) == y[:300]).mean() > 0.9
    new = model.predict(x[300:])
    assert new.sets[np.arange(2000), y[300:]].mean() > 0.87
    assert (new.status == "unfamiliar").mean() < 0.09


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "cross-ensemble"),
        ({"calibration_share": 0.3}, "global"),
        ({"epsilon": 8, "rounds": 1}, "global"),
        ({"hidden": (1500, 1500), "rounds": 1}, "global"),
        ({"method": "laplace"}, "laplace"),
    ],
)
def test_auto_takes_folds_unless_one_split_is_called_for(settings, method):
    x = np.random.default_rng(0).normal(size=(120, 3))
    model = feduq.fit("mlp", (x, (x[:, 0] > 0).astype(int)), **{"workers": 2, "rounds": 2, "hidden": 4} | settings)
    assert model.method == model.config["method"] == method
    assert len(model.state_dicts()) == (5 if method == "cross-ensemble" else 1)


def test_masks_the_config_and_saving_all_give_the_same_model(tmp_path):
    train, new = table(240), table(50, 1)
    model = feduq.fit("mlp", train, **SMALL)
    model.save(tmp_path / "model")
    again = {name: value for name, value in model.config.items() if name != "model"}
    expected = model.predict(new)
    for other in feduq.fit("mlp", train, secure=True, **SMALL), feduq.fit("mlp", train, **again):
        assert other.predict(new).probabilities == pytest.approx(expected.probabilities, abs=1e-4)
    loaded = feduq.load(tmp_path / "model")
    assert (loaded.predict(new).status == expected.status).all()
    for stored, fitted in zip(*(unwrap(own).calibrated.detector.distances for own in (loaded, model)), strict=True):
        assert stored.factor.equal(fitted.factor)
    assert len(unwrap(loaded).calibrated.detector.distances) == 5


def test_a_new_row_s_distance_is_the_geometric_mean_of_the_members_distances():
    predictor, new = feduq.fit("mlp", table(240), **SMALL), table(20, 1)
    model, logs = unwrap(predictor), []
    for number, member in enumerate(model.posterior.folds):
        alone = replace(model, posterior=member, calibrated=model.calibrated.of_fold(number))
        logs.append(np.log(alone.predict(model.read(new)).scores["distance"]))
    assert np.std(logs, 0).min() > 0
    assert predictor.predict(new).scores["distance"] == pytest.approx(np.exp(np.mean(logs, 0)))


@pytest.mark.parametrize(("offset", "steps"), [(0, 2), (10, 1)])
def test_folds_take_two_local_steps_unless_the_workers_targets_differ_widely(offset, steps):
    rng = np.random.default_rng(0)
    parts = [(rng.normal(size=(30, 2)), rng.normal(size=30) + offset * worker) for worker in range(3)]
    assert feduq.fit("linear", parts, on_round=lambda info: True).config["local_steps"] == steps


def test_no_two_folds_distances_differ_by_a_column_that_one_row_moves():
    """Six rows have a flag, which is enough for all rows together, but for no fold."""
    train = table(400).assign(flag=(np.arange(400) < 6) * 1.0)
    train.loc[:5, "b"] = 2.0
    model = unwrap(feduq.fit("mlp", train, **SMALL))
    names = [feature.name for feature in model.schema.features]
    for distance in model.calibrated.detector.distances:
        covariance = torch.linalg.inv(distance.whitening @ distance.whitening.T)[-5:, -5:]
        scale = covariance.diagonal().sqrt()
        assert abs((covariance / scale / scale[:, None])[names.index("flag"), names.index("b")]) < 0.02


@pytest.mark.parametrize(
    ("settings", "cause"), [({"calibration_share": 0}, "calibrates on all rows"), ({"members": 1}, "two members")]
)
def test_a_job_that_cannot_have_folds_is_refused(settings, cause):
    with pytest.raises(feduq.FeduqError, match=cause):
        feduq.fit("mlp", table(60), method="cross-ensemble", **SMALL | settings)


def test_the_predictor_of_a_round_calibrates_by_its_folds_as_the_finished_model_does():
    train, rounds = table(200), []
    model = feduq.fit("mlp", train, on_round=lambda info: rounds.append(info.predictor()), **SMALL | {"rounds": 1})
    early, finished = (feduq.calibrate(own, train).predict(train).probabilities for own in (rounds[0], model))
    assert early == pytest.approx(finished)


@pytest.mark.parametrize("method", ["global", "cross-ensemble"])
def test_a_comparison_does_not_take_folds_unasked_that_its_start_has_trained_on(method):
    train = table(200)
    start = feduq.fit("mlp", train, method=method, **SMALL | {"rounds": 1})
    with pytest.warns(feduq.FeduqWarning, match="cross-ensemble is skipped: the model to start from has trained"):
        feduq.compare("mlp", train, test=table(30, 1), start_from=start, samples=2, **SMALL | {"rounds": 1})


def test_one_split_that_starts_from_the_folds_of_a_comparison_holds_out_only_the_first_fold():
    train, short, kept = table(200), SMALL | {"rounds": 1}, []
    both = {"methods": ["global", "cross-ensemble"], "calibration_share": 0.4}
    feduq.compare("mlp", train, on_round=lambda info: kept.append(info.predictor()), **both, **short)
    model = feduq.fit("mlp", train, start_from=kept[-1], method="global", **short)
    holdout = unwrap(model).record.setup.holdout
    assert (holdout.share, holdout.doubt) == (0.2, "")


def test_without_rounds_folds_stay_as_they_are_and_give_no_other_ensemble():
    train = table(100)
    start = feduq.fit("mlp", train, **SMALL | {"rounds": 1})
    again = feduq.fit("mlp", train, start_from=start, **SMALL | {"rounds": 0})
    assert unwrap(again).posterior.members.floats.equal(unwrap(start).posterior.members.floats)
    with pytest.raises(feduq.FeduqError, match="copies of the 1"):
        feduq.fit("mlp", train, start_from=start, method="global-ensemble", **SMALL | {"rounds": 0})


def test_folds_of_workers_are_in_doubt_when_the_workers_come_under_other_names_or_as_one():
    train, short = table(300).assign(site=np.arange(300) % 10), {"target": "y", "hidden": 4, "rounds": 1}
    start = feduq.fit("mlp", train, worker_column="site", **short)
    assert start.config["holdout_by"] == "worker"
    for sites, doubted in (train.site, False), (np.arange(300) % 10 + 13, True), (3, True):
        model = feduq.fit("mlp", train.assign(site=sites), start_from=start, **short)
        assert bool(unwrap(model).record.setup.holdout.doubt) == doubted


def test_by_time_the_intervals_also_cover_the_latest_stretch():
    rng = np.random.default_rng(0)
    spread = np.where(np.arange(1400) < 800, 1.0, 3.0)  # the last fifth of training, and all that follows
    frame = pd.DataFrame({"day": np.arange(1400) // 5, "a": rng.normal(size=1400)})
    frame["y"] = frame.a + spread * rng.normal(size=1400)
    model = feduq.fit("linear", frame[:1000], target="y", time="day", workers=2, rounds=10)
    new = model.predict(frame[1000:])
    assert np.mean((new.lower <= frame.y[1000:]) & (frame.y[1000:] <= new.upper)) > 0.8


def test_folds_are_refused_with_epsilon():
    with pytest.raises(feduq.FeduqError, match="would pay for each member"):
        feduq.fit("linear", (np.eye(40, 3), np.arange(40) % 2), method="cross-ensemble", epsilon=4, rounds=1)

"""A comparison that is judged on the sites' own rows."""

import json

import numpy as np
import pandas as pd
import pytest
from samples import assert_same_figures, risks

import feduq
from feduq import FeduqError, FeduqWarning, Method
from feduq.cli.main import run
from feduq.config.settings import parse_settings
from feduq.data.holdout import Holdout
from feduq.data.rows import Rows
from feduq.deploy import wire
from feduq.worker.pinned_worker import PinnedWorker

JOB = {"target": "outcome", "ignore": "dose", "rounds": 2, "engine": "loop", "methods": ["global"]}
SIZES = {"a": 150, "b": 100, "c": 120}


@pytest.fixture(autouse=True)
def _at_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files(nearby, change=lambda frame, name: frame, tested="", **policy):
    for seed, (name, rows) in enumerate(SIZES.items()):
        for stem, frame in ((name, risks(rows, seed)), (f"{name}-test", risks(30, seed + 5))):
            change(frame.drop(columns="site"), name).to_csv(f"{stem}.csv", index=False)
        nearby.add(name, f"{name}.csv", (name in tested and f"{name}-test.csv") or None, **{"min_rows": 1} | policy)
    nearby.agree_on_roster(pin=False)
    return [f"{name}.csv" for name in SIZES]


def figures(runs):
    names = "method", "seed", "rows", "accuracy", "nll", "brier", "rmse", "coverage", "set_size"
    return [{name: own.get(name) for name in names} for own in runs]


def patients(frame, name):
    return frame.assign(patient=[f"{name}-{row // 3:04}" for row in range(len(frame))])


def dated(frame, name):
    return frame.assign(
        date=pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(len(frame)) * 500 // len(frame), "D")
    )


@pytest.mark.parametrize(
    ("change", "settings", "unit"),
    [
        (lambda frame, name: frame, {"methods": ["global", "cross-ensemble"], "members": 2}, "row"),
        (lambda frame, name: frame, {"target": "dose", "ignore": "outcome", "secure": False, "repeats": 2}, "row"),
        (patients, {}, "group"),
        (dated, {}, "time"),
    ],
)
def test_held_back_rows_give_the_figures_of_the_simulation(nearby, change, settings, unit):
    paths = files(nearby, change)
    real = feduq.compare("linear", federation="fed", **JOB | settings)
    simulated = feduq.compare("linear", paths, **JOB | settings)
    assert_same_figures(figures(real.runs), figures(simulated.runs), abs=1e-4)
    assert real.config["holdout_by"] == unit
    assert real.runs[0]["rows"] == pytest.approx(0.2 * 370, abs=0 if unit == "row" else 30)
    by_site = {name: own["rows"] for name, own in real.runs[0]["workers"].items()}
    assert by_site == ({"a": 30, "b": 20, "c": 24} if "secure" in settings else {})
    assert not list(nearby.home.glob("*/kept/*"))


def test_test_files_serve_only_if_every_site_has_one(nearby):
    paths = files(nearby, tested="abc")
    flags = ["--target", "outcome", "--ignore", "dose", "--rounds", "2", "--methods", "global"]
    assert run(["compare", "--federation", "fed", *flags, "--engine", "loop", "--out", "across"]) == 0
    tests = [f"{name}-test.csv" for name in SIZES]
    simulated = feduq.compare("auto", paths, tests, **JOB)
    real = json.loads((nearby.home / "across/results.json").read_text())["runs"]
    assert_same_figures(figures(real), figures(simulated.runs), abs=1e-4)
    nearby.restart("b", test="b.csv")
    assert feduq.compare("linear", federation="fed", secure=False, **JOB).runs[0]["rows"] == 74


def test_settings_are_compared_and_a_stopped_comparison_resumes(nearby):
    paths, job = files(nearby), JOB | {"methods": ["global", Method("narrow", hidden=[4], lr=0.3)], "hidden": [8]}

    def stop(name, request, reply):
        train = wire.decode(request, wire.SiteRequest).train
        assert not (train and train.plan.lr == 0.3 and train.round)
        return reply

    nearby.tamper = stop
    with pytest.raises(AssertionError):
        feduq.compare("mlp", federation="fed", resume="checkpoints", **job)
    nearby.tamper = lambda name, request, reply: reply
    nearby.restart("b")
    real = feduq.compare("mlp", federation="fed", resume="checkpoints", **job)
    assert_same_figures(figures(real.runs), figures(feduq.compare("mlp", paths, **job).runs), abs=1e-4)
    with pytest.raises(FeduqError, match="only in a simulation"):
        feduq.compare("mlp", federation="fed", methods=[Method("own", link=lambda outputs: outputs)])


def test_a_site_holds_back_no_rows_that_are_fewer_than_its_min_rows(nearby):
    files(nearby)
    nearby.restart("b", settings=parse_settings({"min_rows": 21}))
    with pytest.raises(FeduqError, match="Only a, c would hold rows back"):
        feduq.compare("linear", federation="fed", **JOB)
    assert '"train": {' not in (nearby.home / "a/audit.jsonl").read_text()
    with pytest.warns(FeduqWarning, match="no rows of b"):
        (own,) = feduq.compare("linear", federation="fed", secure=False, **JOB).runs
    assert (own["rows"], list(own["workers"])) == (54, ["a", "c"])


def test_no_figure_leaves_without_the_noise_of_epsilon(nearby):
    files(nearby)
    with pytest.raises(FeduqError, match=r"without noise.*Pass --test"):
        feduq.compare("linear", federation="fed", epsilon=1, **JOB)
    nearby.restart("b", settings=parse_settings({"epsilon": 1, "target": "outcome"}))
    with pytest.raises(FeduqError, match="At b: It has a ceiling"):
        feduq.compare("linear", federation="fed", **JOB)


@pytest.mark.parametrize("change", [patients, dated])
def test_sites_with_a_roster_hold_back_the_same_rows_whatever_the_seed(nearby, change, monkeypatch):
    files(nearby, change, min_rows=5, target="outcome")
    nearby.agree_on_roster()
    chosen, held_back = set(), PinnedWorker.held_back
    monkeypatch.setattr(
        PinnedWorker, "held_back", lambda *given: chosen.add((marks := held_back(*given)).tobytes()) or marks
    )
    for seed in (0, 1):
        (own,) = feduq.compare("linear", federation="fed", seed=seed, calibration_share=0.2 * seed, **JOB).runs
    assert (len(chosen), own["rows"], own["workers"]) == (3, sum(map(sum, chosen)), {})
    with pytest.raises(FeduqError, match="holds every job to the test_share of its first"):
        feduq.compare("linear", federation="fed", test_share=0.25, **JOB)


def test_at_a_site_with_a_roster_test_rows_are_whole_bundles_and_the_others_keep_their_lots():
    rows = Rows("", np.zeros((203, 1)), np.arange(203) % 2)
    worker, rule = PinnedWorker("a", rows, None, {}, rows, 5, "secret"), Holdout(0.2, 0)
    lots, marks = worker.lots(Holdout(0.3, 7)), worker.held_back(rule)
    assert marks.sum() == pytest.approx(0.2 * 203, abs=5)
    assert not set(lots[marks]) & set(lots[~marks])
    np.testing.assert_array_equal(worker.part(np.flatnonzero(~marks), rule).lots(Holdout(0.3, 7)), lots[~marks])

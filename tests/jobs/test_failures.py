"""One method's failure costs only its own run."""

import json
from dataclasses import replace

import numpy as np
import pytest
from samples import TRAINING_METHODS, blobs, net, sites

import feduq
from feduq.worker.local_workers import LocalWorkers

DATA, TEST = sites(60, 90, 70), blobs(30, seed=8)


def test_the_other_runs_are_as_they_would_be_alone_and_the_report_names_the_failure(tmp_path):
    with pytest.warns(feduq.FeduqWarning, match="swag has no run with seed 0. Training diverged"):
        both = feduq.compare(net, DATA, TEST, methods="swag,global,laplace", rounds=2, swag_lr=1e30, repeats=2)
    alone = feduq.compare(net, DATA, TEST, methods="global,laplace", rounds=2, repeats=2)
    assert both.to_frame().drop(columns="train_seconds").equals(alone.to_frame().drop(columns="train_seconds"))
    both.save(tmp_path / "out")
    failures = json.loads((tmp_path / "out/results.json").read_text())["failures"]
    assert [(failure["method"], failure["seed"]) for failure in failures] == [("swag", 0), ("swag", 1)]
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert "swag failed, and so has no figures" in page
    assert "of 2 repeats" in page


def test_a_first_repeat_without_any_run_still_gives_a_report(tmp_path):
    def second_time(participants):
        return (
            [(worker, 0) for worker in participants.workers] for _ in range(participants.rounds * participants.seed)
        )

    with pytest.warns(feduq.FeduqWarning, match="schedule ends"):
        comparison = feduq.compare(
            net, DATA, TEST, methods=[feduq.Method("late", schedule=second_time)], rounds=2, repeats=2
        )
    comparison.save(tmp_path / "out")
    assert [run["seed"] for run in comparison.runs] == [1]
    assert "late failed in 1 of 2 repeats" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_methods_that_share_a_diverged_run_fail_without_training_it_again(monkeypatch):
    rounds, train = [], LocalWorkers.train
    monkeypatch.setattr(
        LocalWorkers, "train", lambda self, request: rounds.append(request.plan.lr) or train(self, request)
    )
    gentle = feduq.Method("gentle", lr=0.01)
    comparison = feduq.compare(net, DATA, TEST, methods=["global", "swag", "laplace", gentle], rounds=2, lr=1e30)
    assert [run["method"] for run in comparison.runs] == ["gentle"]
    assert [failure["method"] for failure in comparison.failures] == ["global", "swag", "laplace"]
    assert rounds.count(1e30) == 1


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_a_users_code_that_fails_costs_only_its_run():
    def late(x):
        return np.full((1, len(x), 3), 1 / 3) if len(x) < 5 else 1 / 0

    broken = feduq.Method("broken", loss=lambda outputs, y: outputs[99])
    comparison = feduq.compare(net, DATA, TEST, methods=["global", broken], others={"late": late}, rounds=1)
    assert [run["method"] for run in comparison.runs] == ["global"]
    assert ["Error" in failure["error"] for failure in comparison.failures] == [True, True]


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_training_alone_may_diverge_without_taking_the_comparison_along(tmp_path, monkeypatch):
    train = LocalWorkers.train

    def diverging(self, request):
        return train(
            self, replace(request, plan=replace(request.plan, lr=1e30)) if request.run == "local-ensemble" else request
        )

    monkeypatch.setattr(LocalWorkers, "train", diverging)
    comparison = feduq.compare(net, DATA, rounds=2)
    assert [failure["method"] for failure in comparison.failures] == ["local-ensemble"]
    assert len(comparison.runs) == len(TRAINING_METHODS) - 1
    assert "gain" not in comparison.runs[0]["workers"]["worker-0"]


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
def test_if_every_method_fails_the_first_error_is_raised():
    with pytest.raises(feduq.FeduqError, match="diverged in round 1 of global"):
        feduq.compare(net, DATA, TEST, methods="global,rotating-ensemble", rounds=2, lr=1e30, repeats=2)


def test_a_score_that_fails_stops_the_comparison_at_once(monkeypatch):
    runs, train = set(), LocalWorkers.train
    monkeypatch.setattr(LocalWorkers, "train", lambda self, request: runs.add(request.run) or train(self, request))
    with pytest.raises(feduq.FeduqError, match='score "bad" failed'):
        feduq.compare(net, DATA, TEST, rounds=1, scores={"bad": lambda *, features: features[:, 99]})
    assert runs == {"global"}

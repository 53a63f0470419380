"""A site's own say in a job, and the model that it gets at the end."""

import logging
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from deploy.site_files import tables
from samples import patients

import feduq
from feduq.cli.main import run
from feduq.deploy import wire
from feduq.deploy.coordinator import remote_workers
from feduq.deploy.site import opened_rows
from feduq.deploy.site.approvals import Approvals
from feduq.deploy.wire import ModelPart, QueryRequest, SiteReply, SiteRequest, Terms

JOB = {"target": "outcome", "rounds": 2}


def ask(nearby, request):
    return wire.decode(nearby.members["a"].respond(wire.encode(request)), SiteReply)


def test_a_job_waits_for_approval_and_the_coordinator_says_for_whom(nearby, caplog, capsys):
    tables(nearby)
    nearby.restart("b", approve=True)
    site, shown = str(nearby.home / "b"), []

    def operator(name, request, reply):
        if job := wire.decode(reply, SiteReply).waiting:
            assert run(["deploy", "approve", site]) == 0
            shown.append(capsys.readouterr().out)
            assert run(["deploy", "approve", site, job]) == 0
        return reply

    nearby.tamper = operator
    with caplog.at_level(logging.INFO, "feduq"):
        feduq.fit("mlp", federation=nearby.home / "fed", method="swag", ignore="age", **JOB)
    (text,) = shown
    assert "Waiting for b to approve" in caplog.text + capsys.readouterr().err
    lines = dict(map(str.strip, line.split(":", 1)) for line in text.splitlines() if line.startswith(" "))
    assert (lines["Target"], lines["Method"], lines["Budget"][:4], lines["Masking"][:4]) == (
        "outcome",
        "swag",
        "none",
        "none",
    )
    assert lines["Columns"] == "at most " + ", ".join(name for name in patients(5) if name not in ("age", "outcome"))
    assert not list((nearby.home / "b/jobs").glob("*/*"))
    assert run(["deploy", "approve", site, "../../site"]) == 2


def test_an_approval_holds_only_for_the_terms_that_were_shown(nearby):
    tables(nearby, approve=True)
    counts = QueryRequest("category_counts", {"columns": ["age"]}, None)
    request = SiteRequest(
        "job", "a", {"target": "outcome", "ignore": ["age"]}, measure=counts, terms=Terms(command="fit\nBudget: 1")
    )
    approvals = Approvals(nearby.home / "a")
    assert "\nBudget" not in approvals.approve(ask(nearby, request).waiting)
    assert 'ignores "age"' in ask(nearby, request).refusal
    labels = replace(request, measure=QueryRequest("label_counts", {}, None))
    assert ask(nearby, labels).content
    for other in (replace(labels, job="next"), replace(labels, reading={"target": "age"})):
        assert ask(nearby, other).waiting
    approvals.approve(ask(nearby, secure := replace(labels, terms=Terms(secure=True))).waiting)
    assert "only masked sums" in ask(nearby, secure).refusal
    assert "with epsilon" in ask(nearby, replace(labels, terms=Terms(epsilon=1, delta=1e-5))).refusal


def test_each_site_gets_the_model_and_calibrates_it_on_its_held_out_rows(nearby, monkeypatch, caplog):
    paths = tables(nearby, sizes=(300, 90, 100))
    monkeypatch.setattr(remote_workers, "_MODEL_PART", 30_000)
    trained = feduq.fit("mlp", federation=nearby.home / "fed", **JOB)
    for name in "cba":
        (folder,) = (nearby.home / name / "models").iterdir()
        assert sorted(file.name for file in folder.iterdir()) == ["README.md", "model.json", "weights.safetensors"]
        assert "trained by real sites" in (folder / "README.md").read_text(encoding="utf-8")
        own = feduq.load(folder)
        np.testing.assert_array_equal(own.predict(paths[0]).probabilities, trained.predict(paths[0]).probabilities)
    with caplog.at_level(logging.INFO, "feduq"), warnings.catch_warnings(record=True, action="always") as said:
        feduq.calibrate(own, paths[0])
    assert "scored by the member that left its fold out" in caplog.text
    assert not [warning for warning in said if "cannot" in str(warning.message)]


def test_a_site_that_cannot_keep_the_model_does_not_fail_the_job(nearby):
    tables(nearby)
    (nearby.home / "b/models").touch()
    with pytest.warns(feduq.FeduqWarning, match="b did not get the model"):
        feduq.fit("mlp", federation=nearby.home / "fed", **JOB)
    assert list((nearby.home / "c/models").iterdir())


def test_a_site_takes_only_a_models_own_files_and_only_from_its_own_job(nearby):
    tables(nearby)
    request = SiteRequest("job", "a", {"target": "outcome"})

    def refusal(file, offset=0, last=False):
        return ask(nearby, replace(request, model=ModelPart(file, offset, torch.ones(3).byte(), last))).refusal

    assert "no part in that job" in refusal("model.json")
    ask(nearby, replace(request, measure=QueryRequest("profile", {}, None)))
    assert "no file of a model" in refusal("../../../site.toml")
    assert "earlier part" in refusal("model.json", 5)
    assert "does not open" in refusal("model.json", last=True)
    assert not (nearby.home / "a/models").exists()


def test_taking_a_model_reads_no_rows_and_the_model_names_no_path(nearby, monkeypatch):
    tables(nearby)
    seen = []
    nearby.tamper = lambda name, request, reply: seen.append(wire.decode(request, SiteRequest)) or reply
    monkeypatch.setattr(remote_workers.RemoteWorkers, "release", lambda self: None)
    feduq.fit("linear", federation=nearby.home / "fed", **JOB)
    monkeypatch.delattr(opened_rows, "read_site_data")
    for request in [own for own in seen if own.model and own.site == "a"]:
        assert ask(nearby, replace(request, reading={"target": "age"})).refusal is None
    assert [str(nearby.home) in file.read_text() for file in nearby.home.glob("a/models/*/*.json")] == [False] * 2

"""Private training at real sites, and a site's own ceiling on ε."""

import json
from dataclasses import replace

import pandas as pd
import pytest
from deploy.site_files import arrays, tables
from samples import SCHEMA, blobs, reference_epsilon, renyi_epsilon

import feduq
from feduq import FeduqError
from feduq.config.settings import parse_settings
from feduq.deploy import wire
from feduq.deploy.site.epsilon_ceiling import Ceiling
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.encoders.window import WindowEncoder
from feduq.privacy.renyi_filter import RenyiFilter

PRIVATE = {"keep_momentum": False, "federation": "fed", "epsilon": 2, "rounds": 3, "swag_steps": 2}
PRIVATE |= {"schema": "classes.toml"}


@pytest.fixture(autouse=True)
def _beside_the_schema(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def on_disk(nearby, held_out=False):
    entries = json.loads((nearby.home / "a/spent.json").read_text())["spent"]
    return [entry for entry in entries if entry["held_out"] == held_out]


def test_a_ceiling_holds_over_jobs_and_restarts_and_refuses_before_the_first_step(nearby):
    arrays(nearby, epsilon=3)
    run = feduq.evaluate(feduq.fit("linear", **PRIVATE), blobs(9))
    spent = max(reference_epsilon(on_disk(nearby, side)) for side in (False, True))
    assert spent == pytest.approx(run["epsilon"], rel=0.01)
    feduq.fit("linear", **PRIVATE)
    arrays(nearby, epsilon=3)
    before = on_disk(nearby)
    with pytest.raises(FeduqError, match=r"would bring it to ε = 3\.\d* at δ = 1e-05, past its ceiling of 3\."):
        feduq.fit("linear", **PRIVATE)
    assert on_disk(nearby) == before


def test_a_comparison_across_sites_has_one_budget_for_all_methods(nearby):
    arrays(nearby, epsilon=2)
    runs = feduq.compare("linear", test=blobs(9), methods=["global", "swag", "global-ensemble"], **PRIVATE).runs
    assert [entry["steps"] for entry in on_disk(nearby)] == [3 * 6 + 2]
    assert [entry["steps"] for entry in on_disk(nearby, held_out=True)] == [3]
    assert all(1.7 < run["epsilon"] == run["epsilon_total"] <= 2 for run in runs)
    for side in (False, True):  # the noise is the least that fits the filter
        assert 1.97 < renyi_epsilon(on_disk(nearby, side), RenyiFilter(2, 1e-5).order) <= 2


def test_a_site_with_a_ceiling_answers_nothing_else(nearby):
    paths = arrays(nearby, epsilon=9)
    with pytest.raises(FeduqError, match="only in training with epsilon"):
        feduq.fit("linear", federation="fed")
    with pytest.raises(FeduqError, match="only in training with epsilon"):
        feduq.evaluate(feduq.fit("linear", paths, rounds=1), federation="fed")
    undeclared = PRIVATE | {"schema": None}
    assert feduq.fit("linear", positive=[7], **undeclared).classes == [0, 1]  # whether or not any row is a 7
    with pytest.raises(FeduqError, match="Declare them public"):
        feduq.fit("linear", **undeclared)
    labels = wire.SiteRequest("job", "a", {}, measure=wire.QueryRequest("public_facts", {"classes": True}, None))
    assert "names no label" in wire.decode(nearby.members["a"].respond(wire.encode(labels)), wire.SiteReply).refusal
    with pytest.raises(FeduqError, match="takes no ood_classes"):
        feduq.fit("linear", ood_classes=[2], **PRIVATE)


def test_a_table_trains_by_a_declared_schema_and_nothing_of_it_leaves(nearby):
    (nearby.home / "schema.toml").write_text(SCHEMA, encoding="utf-8")
    settings = PRIVATE | {"target": "outcome", "schema": nearby.home / "schema.toml"}
    tables(nearby, epsilon=9)
    with pytest.raises(FeduqError, match="must fix the target"):
        feduq.fit("linear", **settings)
    tables(nearby, lambda frame: frame.replace({"outcome": {"ill": "undeclared"}}), epsilon=9, target="outcome")
    assert feduq.fit("linear", **settings).classes == ["gesünder", "ill"]
    for word in (b"undeclared", b"smoker", b"income", b"daily", b"counts", b"fewer"):
        assert word not in nearby.sent


@pytest.fixture
def asked(nearby):
    """Site a after a job that took all of its ceiling of 2.1, with that job's last request and reply."""
    arrays(nearby, epsilon=2.1)
    seen = []

    def tamper(name, request, reply):
        if name == "a" and (ask := wire.decode(request, wire.SiteRequest)).train:
            assert on_disk(nearby)[0]["steps"] == 2 * (ask.train.round + 1)  # before the reply has left
            seen.append((request, reply))
        return reply

    nearby.tamper = tamper
    feduq.fit("linear", **PRIVATE, calibration_share=0)
    nearby.restart("a")
    return nearby.members["a"], *seen[-1]


def test_a_request_that_is_sent_again_gets_the_same_reply_for_nothing(nearby, asked):
    site, request, reply = asked
    assert site.respond(request) == reply
    assert on_disk(nearby)[0]["steps"] == 6


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        (lambda r: replace(r, round=9), "past its ceiling"),
        (lambda r: replace(r, plan=replace(r.plan, noise=replace(r.plan.noise, multiplier=0.5, steps=1))), "past its"),
        (lambda r: replace(r, plan=replace(r.plan, noise=replace(r.plan.noise, multiplier=0.0))), "malformed"),
        (lambda r: replace(r, plan=replace(r.plan, clip=None)), "malformed"),
        (lambda r: replace(r, plan=replace(r.plan, class_weights=(1.0,))), "malformed"),
        (lambda r: replace(r, plan=replace(r.plan, noise=None)), "only in training with epsilon"),
        (lambda r: replace(r, setup=replace(r.setup, holdout=replace(r.setup.holdout, share=0.5))), "malformed"),
    ],
)
def test_a_site_does_not_take_the_coordinators_word(asked, change, refusal):
    site, request, _ = asked
    ask = wire.decode(request, wire.SiteRequest)
    answer = wire.decode(site.respond(wire.encode(replace(ask, train=change(ask.train)))), wire.SiteReply)
    assert refusal in answer.refusal


@pytest.mark.parametrize("in_schema", [True, False])
@pytest.mark.parametrize("own", [{"epsilon": 9}, {}], ids=["ceiling", "approved"])
def test_a_window_is_refused_wherever_a_request_brings_it(tmp_path, asked, own, in_schema):
    ask, ceiling = wire.decode(asked[1], wire.SiteRequest), Ceiling(tmp_path, parse_settings(own))
    ceiling.check_private(ask, approved=not own)
    windows = WindowEncoder.over(TableEncoder.with_features([Feature("x", "number")]), 8, (), 0)
    setup = replace(ask.setup, schema=replace(ask.setup.schema, encoder=windows))
    change = {"train": replace(ask.train, setup=setup)} if in_schema else {"reading": {"window": 8}}
    with pytest.raises(FeduqError, match="takes no window"):
        ceiling.check_private(replace(ask, **change), approved=not own)


@pytest.mark.parametrize("own", [{"epsilon": 9}, {}], ids=["ceiling", "none"])
def test_a_site_lets_no_row_choose_the_order_of_dates_in_a_private_job(nearby, own):
    (nearby.home / "schema.toml").write_text("classes = [0, 1]\n[columns]\nseen = [2020-01-01, 2020-12-31]\n")
    settings = PRIVATE | {"target": "y", "schema": nearby.home / "schema.toml", "calibration_share": 0}
    frame = pd.DataFrame({"seen": [f"{day}/1/2020" for day in range(1, 21)], "y": [0, 1] * 10})
    tables(nearby, lambda _: frame, target="y", **own)
    with pytest.raises(FeduqError, match="other rows may not decide"):
        feduq.fit("linear", **settings)
    tables(nearby, lambda _: frame, target="y", date_order="dmy", **own)
    assert feduq.fit("linear", **settings).classes == [0, 1]


def test_nothing_leaves_if_the_spending_cannot_be_written(nearby):
    arrays(nearby)
    (nearby.home / "a/spent.part").mkdir()
    with pytest.raises(FeduqError, match="At a: It could not"):
        feduq.fit("linear", **PRIVATE, method="local-ensemble")
    assert not list(nearby.home.glob("a/kept/*/*.safetensors"))  # which a later request could fetch


def test_a_damaged_record_stops_the_worker(nearby):
    arrays(nearby)
    (nearby.home / "a/spent.json").write_text("{")
    with pytest.raises(FeduqError, match="Restore it"):
        arrays(nearby)


def test_a_release_under_another_split_is_added_to_the_training(nearby):
    arrays(nearby, epsilon=2)
    seen = []
    nearby.tamper = lambda name, request, reply: seen.append(wire.decode(request, wire.SiteRequest)) or reply
    assert feduq.fit("linear", **PRIVATE).predict(blobs(3)[0]).status is not None
    first = next(request for request in seen if request.train)
    release = next(request for request in seen if request.measure and request.setup)
    (nearby.home / "a/spent.json").unlink()
    nearby.restart("a")

    def refusal(request):
        return wire.decode(nearby.members["a"].respond(wire.encode(request)), wire.SiteReply).refusal

    def under(**changes):
        setup = replace(release.setup, holdout=replace(release.setup.holdout, **changes))
        return replace(release, measure=replace(release.measure, setup=setup))

    assert refusal(first) is None
    for other in (under(seed=1), under(share=0.9), replace(release, job="another")):
        assert "past its ceiling" in refusal(other)
    assert "malformed" in refusal(under(secret=False))
    assert refusal(release) is None
    assert "past its ceiling" in refusal(replace(release, terms=wire.Terms(command="again")))


def test_the_coordinator_cannot_choose_the_rows_through_task_or_categorical(nearby):
    tables(nearby, lambda frame: frame.assign(outcome=["1", "2", "-"] * 30), (90,) * 3, epsilon=9, target="outcome")
    facts = wire.QueryRequest("public_facts", {"classes": False}, None)
    replies = [
        nearby.members["a"].respond(wire.encode(wire.SiteRequest(str(reading), "a", reading, measure=facts)))
        for reading in ({}, {"task": "regression"}, {"task": "classification"}, {"categorical": ["outcome"]})
    ]
    assert wire.decode(replies[0], wire.SiteReply).content
    assert replies == [replies[0]] * 4


def test_a_private_job_is_masked_too_and_gives_statuses(nearby):
    arrays(nearby, epsilon=2)
    nearby.agree_on_roster()
    assert (
        feduq.fit("linear", **PRIVATE | {"federation": nearby.home / "fed"}, secure=True).predict(blobs(3)[0]).status
        is not None
    )
    assert [entry["steps"] for side in (False, True) for entry in on_disk(nearby, side)] == [6, 1]

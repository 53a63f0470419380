"""Private training at real sites, and a site's own ceiling on ε."""

import json
from dataclasses import replace

import pytest
from deploy.site_files import arrays, tables
from samples import SCHEMA, blobs, reference_epsilon

import feduq
from feduq import FeduqError
from feduq.deploy import wire

PRIVATE = {"keep_momentum": False, "federation": "fed", "epsilon": 2, "rounds": 3, "swag_steps": 2}


def on_disk(nearby, name="a"):
    return json.loads((nearby.home / name / "spent.json").read_text())["spent"]


def test_a_ceiling_holds_over_jobs_and_restarts_and_refuses_before_the_first_step(nearby):
    arrays(nearby, epsilon=2.7)
    run = feduq.evaluate(feduq.fit("linear", **PRIVATE), blobs(9))
    assert reference_epsilon(on_disk(nearby)) == pytest.approx(run["epsilon"], rel=0.01)
    feduq.fit("linear", **PRIVATE)
    arrays(nearby, epsilon=2.7)
    before = on_disk(nearby)
    with pytest.raises(FeduqError, match=r"would bring it to ε = 2\.[89]\d* at δ = 1e-05, past its ceiling of 2\.7"):
        feduq.fit("linear", **PRIVATE)
    assert on_disk(nearby) == before


def test_a_comparison_across_sites_has_one_budget_for_all_methods(nearby):
    arrays(nearby, epsilon=2)
    runs = feduq.compare("linear", test=blobs(9), methods=["global", "swag", "global-ensemble"], **PRIVATE).runs
    assert [entry["steps"] for entry in on_disk(nearby)] == [3 * 6 + 2]
    assert all(1.96 < run["epsilon"] == run["epsilon_total"] <= 2 for run in runs)


def test_a_site_with_a_ceiling_answers_nothing_else(nearby):
    paths = arrays(nearby, epsilon=9)
    with pytest.raises(FeduqError, match="only in training with epsilon"):
        feduq.fit("linear", federation="fed")
    with pytest.raises(FeduqError, match="only in training with epsilon"):
        feduq.evaluate(feduq.fit("linear", paths, rounds=1), federation="fed")
    assert feduq.fit("linear", positive=[7], **PRIVATE).classes == [0, 1]  # whether or not any row is a 7
    with pytest.raises(FeduqError, match="takes ood_classes only from its own"):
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
    """Site a after a job that took 2 of its ceiling of 2.1, with that job's last request and reply."""
    arrays(nearby, epsilon=2.1)
    seen = []

    def tamper(name, request, reply):
        if name == "a" and (ask := wire.decode(request, wire.SiteRequest)).train:
            assert on_disk(nearby)[0]["steps"] == 2 * (ask.train.round + 1)  # before the reply has left
            seen.append((request, reply))
        return reply

    nearby.tamper = tamper
    feduq.fit("linear", **PRIVATE)
    arrays(nearby, epsilon=2.1)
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

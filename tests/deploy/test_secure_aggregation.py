"""Masked sums at sites in this process, against a coordinator that follows the protocol and one that does not."""

import logging
from dataclasses import replace

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from deploy.site_files import arrays, tables
from samples import assert_same_weights, blobs

import feduq
from feduq import FeduqError
from feduq.deploy import masks, wire
from feduq.deploy.roster import Roster
from feduq.deploy.wire import QueryRequest, SiteReply, SiteRequest
from feduq.models.weight_layout import checksum
from feduq.statistics.registry import QUERIES

JOB = {"target": "outcome", "rounds": 3, "keep_momentum": True, "members": 2}


class Stop(Exception):
    pass


def fit(nearby, model="mlp", **more):
    return feduq.fit(model, federation=nearby.home / "fed", **JOB | {"secure": True} | more)


def recorded(nearby, until=lambda request: False):
    """Return the list that gets each site's name, request and reply. The job stops once `until` holds at the last."""
    seen = []

    def record(name, request, reply):
        seen.append((name, wire.decode(request, SiteRequest), wire.decode(reply, SiteReply)))
        if name == "c" and until(seen[-1][1]):
            raise Stop
        return reply

    nearby.tamper = record
    return seen


def ask(nearby, name, request):
    return wire.decode(nearby.members[name].respond(wire.encode(request)), SiteReply)


@pytest.fixture
def first_round(nearby):
    """The request of a job's first round, which the sites have answered, and their replies."""
    tables(nearby, lambda frame: frame[["age", "outcome"]], min_rows=5)
    nearby.agree_on_roster()
    seen = recorded(nearby, lambda request: request.train)
    with pytest.raises(Stop):
        fit(nearby, numbers="standard")
    return seen[-1][1], [reply.content for _, _, reply in seen[-3:]]


def anew(request, **changes):
    return replace(request, masking=replace(request.masking, exchange="another", **changes))


def with_start(request, change):
    return replace(
        request, train=replace(request.train, starts={m: change(own) for m, own in request.train.starts.items()})
    )


def test_masked_sites_that_pin_no_roster_give_the_simulations_model_and_figures(nearby):
    paths = tables(nearby)
    nearby.agree_on_roster(pin=False)
    more = {"method": "swag", "swag_steps": 4, "engine": "loop"}
    real, simulated = fit(nearby, **more), feduq.fit("mlp", paths, secure=True, **JOB | more)
    assert_same_weights(real.state_dicts()[0], simulated.state_dicts()[0], rtol=0, atol=0)
    there, here = feduq.evaluate(real, federation=nearby.home / "fed"), feduq.evaluate(simulated, paths)
    assert there["accuracy"] == here["accuracy"]
    assert there["coverage"] == here["coverage"]
    assert not there["workers"]


def test_only_names_and_row_counts_arrive_unmasked_and_all_else_is_noise(nearby):
    tables(nearby)
    nearby.agree_on_roster()
    seen = recorded(nearby)
    fit(nearby, class_weight="balanced")
    clear = [(request, reply) for _, request, reply in seen if request.measure and not request.masking]
    assert {request.measure.statistic for request, _ in clear} <= {name for name in QUERIES if QUERIES[name].public}

    def numbers(value):
        if isinstance(value, dict | list):
            return set().union(*map(numbers, value.values() if isinstance(value, dict) else value))
        return set() if isinstance(value, str | bool | None) else {value}

    assert numbers([reply.content for _, reply in clear]) == {0, 120, 90, 100}
    assert not any(reply.withheld for _, _, reply in seen)
    for name in "abc":
        words = torch.cat([r.content for own, _, r in seen if own == name and isinstance(r.content, torch.Tensor)])
        bits = np.unpackbits(words.numpy().view(np.uint8)).reshape(-1, 64)
        assert np.abs(bits.mean(0) - 0.5).max() < 5 * 0.5 / len(bits) ** 0.5
    masked = [b"".join(wire.encode(request)) for _, request, _ in seen if request.masking]
    assert len(set(masked)) * 3 == len(masked)


def test_a_site_with_a_roster_refuses_every_unmasked_request_for_more(nearby, first_round):
    request, _ = first_round
    with pytest.raises(FeduqError, match="only masked sums"):
        fit(nearby, secure=False)
    plain = replace(request, masking=None, site="a")
    queries = [QueryRequest(name, {}, None) for name, query in QUERIES.items() if not query.public]
    for each in (plain, *(replace(plain, train=None, measure=query) for query in queries)):
        assert "only masked sums" in ask(nearby, "a", each).refusal


def test_the_row_count_cannot_be_made_to_count_a_class(nearby):
    tables(nearby)
    nearby.agree_on_roster()
    for job, reading in enumerate([{"ood_classes": ["ill"]}, {"missing": ["ill"]}, {"missing": ["outcome:ill"]}]):
        request = SiteRequest(
            str(job), "a", {"target": "outcome"} | reading, measure=QueryRequest("column_names", {}, None)
        )
        assert "must not count" in ask(nearby, "a", request).refusal


def test_a_swapped_an_added_and_a_missing_key_are_refused(nearby, first_round):
    request, _ = first_round
    roster, keys, identity = request.masking.roster, request.masking.keys, ec.generate_private_key(ec.SECP384R1())
    forged = masks.sign(X25519PrivateKey.generate(), identity, request.job, roster)
    own = {name: roster.key(name) for name in roster.sites}
    for changes, refusal in (
        ({"keys": keys | {"b": forged}}, "not signed"),
        ({"keys": keys | {"b": replace(keys["b"], key=forged.key)}}, "not signed"),
        ({"keys": keys | {"d": forged}}, "one key for each"),
        ({"keys": {name: keys[name] for name in "ab"}}, "one key for each"),
        ({"roster": Roster.of(own | {"b": identity.public_key()})}, "Its roster is"),
        ({"roster": Roster.of(own | {"d": identity.public_key()})}, "Its roster is"),
    ):
        assert refusal in ask(nearby, "a", anew(request, **changes)).refusal


def test_a_sum_over_fewer_sites_is_noise(first_round):
    _, parts = first_round
    assert masks.unmasked_sum(parts).abs().max() < 2**50
    with pytest.raises(FeduqError, match="do not cancel"):
        masks.unmasked_sum(parts[:2])


def test_other_weights_for_one_site_spoil_that_sum_and_the_next(nearby, first_round):
    request = anew(first_round[0])
    other = with_start(request, lambda state: replace(state, floats=state.floats * 0))
    following = replace(request, train=replace(request.train, round=1))
    for requests in ((request, other, other), (following,) * 3):
        with pytest.raises(FeduqError, match="do not cancel"):
            masks.unmasked_sum([ask(nearby, name, own).content for name, own in zip("abc", requests, strict=True)])


def test_another_frozen_base_for_one_site_spoils_the_sum(nearby):
    (code := nearby.home / "own.py").write_text(
        "from torch import nn\ndef net():\n"
        "    return nn.Sequential(nn.Linear(4, 8).requires_grad_(False), nn.Linear(8, 3))"
    )
    arrays(nearby, models=(f"{code}:net",))
    nearby.agree_on_roster()
    seen = recorded(nearby, lambda request: request.train)
    with pytest.raises(Stop):
        fit(nearby, f"{code}:net", target=None)

    def part(name, exchange, value):
        frozen = torch.full((40,), value)
        named = torch.tensor(list(checksum(frozen)), dtype=torch.uint8)
        request = with_start(seen[-1][1], lambda state: replace(state, frozen=named))
        return ask(nearby, name, replace(request, masking=replace(request.masking, exchange=exchange), frozen=[frozen]))

    masks.unmasked_sum([part(name, "same", 0.1).content for name in "abc"])
    with pytest.raises(FeduqError, match="do not cancel"):
        masks.unmasked_sum([part(name, "other", 0.1 * (name == "a")).content for name in "abc"])


def test_a_request_that_comes_again_gets_the_same_bytes_or_a_refusal(nearby, first_round):
    request, parts = first_round
    nearby.restart("a")
    assert ask(nearby, "a", request).content.equal(parts[0])
    assert not (ask(nearby, "a", anew(request)).content == parts[0]).any()
    assert "answered this request before" in ask(nearby, "a", request).refusal
    ask(nearby, "a", SiteRequest(request.job, "a", {}))
    assert "lost this job's masking key" in ask(nearby, "a", request).refusal


def test_a_job_that_breaks_in_mid_round_resumes_to_the_weights_of_an_unbroken_one(nearby):
    tables(nearby)
    nearby.agree_on_roster()
    unbroken = fit(nearby)

    def break_off(name, request, reply):
        train = wire.decode(request, SiteRequest).train
        if name == "b" and train and train.round == 1:
            raise Stop
        return reply

    nearby.tamper = break_off
    with pytest.raises(Stop):
        fit(nearby, resume=nearby.home / "checkpoints")
    recorded(nearby)
    nearby.restart("b")
    resumed = fit(nearby, resume=nearby.home / "checkpoints")
    assert_same_weights(resumed.state_dicts()[0], unbroken.state_dicts()[0], rtol=0, atol=0)


def test_an_overflow_stops_the_job_and_only_the_sites_log_names_it(nearby, caplog):
    def make(rows, seed):
        x, y = blobs(rows, seed=seed)
        return x * (1e30 if seed == 1 else 1), y

    arrays(nearby, make)
    nearby.agree_on_roster()
    seen = recorded(nearby)
    with caplog.at_level(logging.INFO, "feduq"), pytest.raises(FeduqError, match="Only that site's log") as error:
        fit(nearby, target=None)
    assert "squares of the reply holds" in caplog.text
    assert "e+" not in str(error.value)
    assert not any(reply.refusal for _, _, reply in seen)


def test_rows_whose_label_no_site_may_name_are_counted_in_a_warning(nearby):
    tables(nearby, lambda frame: frame.assign(outcome=["maybe", *frame["outcome"][1:]]), min_rows=5)
    nearby.agree_on_roster()
    with pytest.warns(feduq.FeduqWarning, match="3 rows have a label of which their site has fewer"):
        assert "maybe" not in fit(nearby).classes
    assert b"maybe" not in nearby.sent


def test_secure_needs_three_keys_and_a_site_needs_its_own_key_in_it(nearby):
    tables(nearby)
    with pytest.raises(FeduqError, match="at least 3 sites"):
        fit(nearby)
    strangers = Roster.of({name: ec.generate_private_key(ec.SECP384R1()).public_key() for name in "abc"})
    with pytest.raises(FeduqError, match="does not have this site's key"):
        nearby.restart("a", roster=strangers)


def test_no_public_query_can_be_made_to_count_a_value(nearby):
    tables(nearby, min_rows=5)
    nearby.agree_on_roster()

    def reply(job, statistic, arguments, **reading):
        query = QueryRequest(statistic, arguments, None)
        return ask(nearby, "a", SiteRequest(job, "a", {"target": "outcome"} | reading, measure=query))

    assert "would count the values" in reply("windows", "column_names", {}, window=5, group="smoker").refusal
    for statistic in ("category_names", "subgroup_values"):
        low, high = (reply("job", statistic, {"columns": ["smoker"], "min_rows": rows}).content for rows in (1, 99))
        assert low == high == {"smoker": ["daily", "früher", "never"]}
    absent = [reply(label, "column_names", {}, positive=["ill", label]).content["fingerprint"] for label in "xy"]
    assert absent[0] != absent[1]
    assert "changed how it reads" in reply("x", "column_names", {}, positive=["ill", "y"]).refusal


def test_the_figures_of_validate_are_not_masked_since_they_have_a_part_for_each_site(nearby):
    tables(nearby)
    seen = recorded(nearby, lambda request: request.measure and request.measure.statistic == "validation")
    with pytest.raises(Stop):
        feduq.validate("linear", federation=nearby.home / "fed", target="outcome", rounds=1, method="global")
    figures = seen[-1][1].measure
    nearby.agree_on_roster()
    seen = recorded(nearby, lambda request: request.train)
    with pytest.raises(Stop):
        fit(nearby)
    assert "no sum" in ask(nearby, "a", replace(seen[-1][1], train=None, measure=figures)).refusal

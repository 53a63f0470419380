"""Posteriors that travel in parts, and models that cannot travel at all."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from deploy.site_files import arrays
from samples import blobs

import feduq
from feduq import FeduqError
from feduq.deploy import large_tensors, wire
from feduq.deploy.large_tensors import HeldTensors, PartMissing, by_parts, part_of
from feduq.deploy.wire import PartName, QueryRequest, SiteReply, SiteRequest
from feduq.errors import Refusal
from feduq.methods import message_sizes

# The network has 4·1000 + 1000 + 1000·3 + 3 = 8,003 weights, so 16 draws have 512,192 bytes, which are six parts.
JOB = {"hidden": 1000, "method": "swag", "rounds": 1, "swag_steps": 2, "samples": 16, "engine": "loop"}
NETWORK = 4 * 8003
X = blobs(9)[0]


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(large_tensors, "PART", 100_000)
    monkeypatch.setattr("feduq.calibration.projection.WIDEST", 16)  # so that the distance is small


def parts_at(nearby, name, size=100_000):
    asked = (json.loads(line)["asked"] for line in (nearby.home / name / "audit.jsonl").open())
    return [request["part"]["name"]["offset"] // size for request in asked if request["part"]]


@pytest.mark.parametrize("secure", [False, True])
def test_draws_that_no_message_holds_travel_once_and_again_after_a_restart(nearby, monkeypatch, secure):
    paths, restarted = arrays(nearby), []
    if secure:
        nearby.agree_on_roster(pin=False)

    def restart_once(name, request, reply):
        assert sum(map(len, request)) < 200_000
        part = wire.decode(request, SiteRequest).part
        if name == "b" and part and part.name.offset and not restarted:
            restarted.append(nearby.restart("b"))
        return reply

    nearby.tamper = restart_once
    monkeypatch.setattr("feduq.deploy.coordinator.remote_workers._MODEL_PART", 100_000)
    real, simulated = (
        feduq.fit("mlp", secure=secure, **JOB, **own) for own in ({"federation": nearby.home / "fed"}, {"data": paths})
    )
    np.testing.assert_allclose(real.predict(X).probabilities, simulated.predict(X).probabilities, atol=1e-5)
    assert parts_at(nearby, "a") == [*range(6)]
    assert parts_at(nearby, "b") == [0, 1, *range(6)]
    np.testing.assert_array_equal(feduq.load(next(nearby.home.glob("b/models/*"))).sample(X), real.sample(X))


def test_a_site_that_reconnects_goes_on_with_the_parts_that_it_has(nearby, monkeypatch):
    def reconnect_once(name, request, reply):
        part = wire.decode(request, SiteRequest).part
        if name == "b" and part and part.name.offset:
            nearby.restarts["b"] = 1
        return reply

    arrays(nearby)
    nearby.tamper = reconnect_once
    monkeypatch.setattr(large_tensors, "PART", 10_000)  # so that one member travels in parts, and then both
    feduq.fit("mlp", federation=nearby.home / "fed", **JOB | {"method": "global-ensemble", "members": 2})
    assert nearby.restarts["b"]
    assert parts_at(nearby, "b", 10_000) == parts_at(nearby, "a", 10_000) == [*range(4), *range(7)]


@pytest.mark.parametrize(("offset", "refusal"), [(0, "does not take the parts"), (7, "request does not name")])
def test_a_site_that_asks_for_wrong_parts_is_rejected(nearby, offset, refusal):
    def ask_wrongly(name, request, reply):
        lacks = wire.decode(reply, SiteReply).lacks_part
        return wire.encode(SiteReply(lacks_part=replace(lacks, offset=offset))) if lacks and name == "b" else reply

    arrays(nearby)
    nearby.tamper = ask_wrongly
    with pytest.raises(FeduqError, match=f"At b: .*{refusal}"):
        feduq.fit("mlp", federation="fed", **JOB)


def test_a_site_checks_the_parts_and_their_size():
    weights = torch.randn(2, 20_000)
    query, large = by_parts(QueryRequest("any", {"weights": weights}, None))
    first, second = (part_of(large, PartName(*large, offset)) for offset in (0, 100_000))

    def completed(last, request=query):
        held = HeldTensors()
        with pytest.raises(PartMissing):
            held.completed(query, first)
        return held.completed(request, last).arguments["weights"]

    assert completed(second).equal(weights)
    with pytest.raises(Refusal, match="checksum"):
        completed(replace(second, content=second.content + 1))
    with pytest.raises(Refusal, match="malformed"):
        completed(replace(second, content=second.content[1:]))
    ((mark, named),) = query.arguments["weights"].items()
    for shape in ([2**20, 2**20], [-2, -20_000]):
        with pytest.raises(Refusal, match="malformed"):
            completed(second, replace(query, arguments={"weights": {mark: named | {"shape": shape}}}))


@pytest.mark.parametrize(
    ("settings", "message", "posterior", "advice"),
    [
        ({"method": "global"}, 1, 99, "upload .* use a smaller model"),
        ({}, 2, 99, "upload .* use a smaller model"),
        ({"secure": True}, 6, 99, "upload .* use a smaller model"),
        ({"method": "global-ensemble", "members": 5}, 5, 99, "use fewer members"),
        ({}, 99, 17, "its 17 networks .* use fewer samples"),
        ({"method": "rotating-ensemble", "members": 5}, 99, 5, "use fewer members"),
    ],
)
def test_what_cannot_travel_is_refused_before_the_first_round(
    nearby, monkeypatch, settings, message, posterior, advice
):
    arrays(nearby)
    nearby.agree_on_roster(pin=False)
    monkeypatch.setattr(message_sizes, "_SPARE", 1)
    monkeypatch.setattr(message_sizes, "LARGEST_MESSAGE", message * NETWORK)
    monkeypatch.setattr(message_sizes, "LARGEST_POSTERIOR", posterior * NETWORK)
    with pytest.raises(FeduqError, match=advice):
        feduq.fit("mlp", federation=nearby.home / "fed", **JOB | settings)
    assert not any(json.loads(line)["asked"]["train"] for line in (nearby.home / "a/audit.jsonl").open())

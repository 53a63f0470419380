"""Machines work together if they have one protocol, and `deploy status` says what each runs."""

import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from deploy.protocol_form import RECORD, form
from deploy.site_files import enrolled, tables
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from samples import assert_same_weights

import feduq
from feduq import FeduqError
from feduq.deploy import versions, wire
from feduq.deploy.coordinator import status
from feduq.deploy.coordinator.activity import note_contact
from feduq.deploy.folders import SiteFolder
from feduq.deploy.site.approvals import Approvals
from feduq.deploy.versions import PROTOCOL, Release
from feduq.locks import exclusive

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

JOB = {"target": "outcome", "rounds": 3, "method": "global", "calibration_share": 0, "numbers": "standard"}
PATCH, NEXT = Release(version="7.0.1", protocol=PROTOCOL), Release(version="8.0.0", protocol=PROTOCOL + 1)


@pytest.fixture
def fed(nearby, monkeypatch):
    tables(nearby)
    control = SimpleNamespace(online=lambda: nearby.members.keys() - nearby.off)
    monkeypatch.setattr(status, "reached", lambda folder: nullcontext(control))
    (nearby.home / "fed/run").mkdir()
    return enrolled(nearby)


def connect(fed, **releases):
    for name, release in releases.items():
        note_contact(fed, public_key_to_bytes(SiteFolder(fed.parent / name).key.public_key()), release)


def test_the_messages_have_the_form_on_record_for_this_protocol():
    advice = "What travels has changed. If this protocol is released, raise PROTOCOL. Then see protocol_form.py."
    assert form().splitlines() == RECORD.read_text(encoding="utf-8").splitlines(), advice


def test_the_manual_lists_this_protocol():
    assert f"\n| {PROTOCOL} | " in (Path(__file__).parents[2] / "docs/reference/operations.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("theirs", "named"), [("0.3.0", "feduq 0.3.0 (protocol 1)"), ("protocol 99", "a feduq of protocol 99")]
)
def test_a_message_of_another_protocol_is_refused_on_both_sides(nearby, fed, theirs, named):
    other = wire.VERSION.encode(), theirs.encode()
    nearby.tamper = lambda name, request, reply: [reply[0].replace(*other), *reply[1:]] if name == "b" else reply
    with pytest.raises(FeduqError, match="At b: ") as error:
        feduq.fit("linear", federation=fed, **JOB)
    assert f"The site runs {named}, and the coordinator {Release.installed()}." in str(error.value)
    reply = nearby.members["a"].respond([wire.encode(wire.SiteRequest("job", "a", {}))[0].replace(*other)])
    assert f"the coordinator {named}." in wire.decode(reply, wire.SiteReply).refusal


@pytest.mark.parametrize("text", ["", "1.0", "\x1b[2J 2", "1.0 two", "9" * 99 + " 2"])
def test_a_header_that_tells_no_release_counts_as_protocol_1(text):
    assert Release.from_header(text) == Release(version=None, protocol=1)


def test_status_names_other_protocols_and_a_job_sends_them_nothing(nearby, fed, cli):
    connect(fed, a=PATCH, b=Release(), c=NEXT)
    code, text, _ = cli(f"deploy status {fed}")
    assert (code, "Another protocol than the coordinator's runs at b, c." in text) == (3, True)
    sites = json.loads(cli(f"deploy status {fed} --json")[1])["sites"]
    assert [(own["version"], own["compatible"]) for own in sites] == [("7.0.1", True), (None, False), ("8.0.0", False)]
    with pytest.raises(FeduqError, match=r"not started: b runs feduq 0.3.0 or earlier \(protocol 1\), c runs feduq 8"):
        feduq.fit("linear", federation=fed, **JOB)
    assert not nearby.messages
    feduq.fit("linear", federation=fed, sites="a", **JOB)


def test_status_exits_with_3_only_while_a_site_is_down_or_its_protocol_unknown(nearby, fed, cli):
    connect(fed, a=PATCH, b=PATCH, c=PATCH)
    next(fed.glob("run/contact-*")).write_text("{")
    code, text, _ = cli(f"deploy status {fed}")
    assert (code, text.count("no contact on record")) == (3, 1)
    connect(fed, a=PATCH, b=PATCH, c=PATCH)
    assert cli(f"deploy status {fed}")[0] == 0
    nearby.off.add("b")
    code, text, _ = cli(f"deploy status {fed} --json")
    assert (code, [own["online"] for own in json.loads(text)["sites"]]) == (3, [True, False, True])


def test_status_shows_the_job_and_who_has_yet_to_approve_it_unless_it_was_killed(nearby, fed, cli):
    nearby.restart("b", approve=True)
    seen = []

    def jobs():
        sites = json.loads(cli(f"deploy status {fed} --json")[1])["sites"]
        return [(own["job"] and own["job"]["command"], own["waits_to_approve"]) for own in sites]

    def operator(name, request, reply):
        if job := wire.decode(reply, wire.SiteReply).waiting:
            seen.append(jobs())
            if len(seen) == 2:
                assert seen[-1] == [("fit", None), ("fit", job), (None, None)]
                Approvals(nearby.home / "b").approve(job)
        elif name == "a" and b'"round": 2' in b"".join(request):
            seen.extend([jobs(), (fed / "run/job.json").read_bytes()])
        return reply

    nearby.tamper = operator
    with exclusive(fed / "job.lock", ""):
        feduq.fit("linear", federation=fed, sites="a,b", **JOB)
        assert jobs() == [(None, None)] * 3
    assert seen[2] == [("fit", None), ("fit", None), (None, None)]
    (fed / "run/job.json").write_bytes(seen[3])
    assert jobs() == [(None, None)] * 3


def test_an_approved_job_resumes_after_a_patch_upgrade_of_all_machines(nearby, fed, monkeypatch):
    whole, asked = feduq.fit("linear", federation=fed, **JOB), []
    nearby.restart("b", approve=True)

    def operator(name, request, reply):
        if job := wire.decode(reply, wire.SiteReply).waiting:
            asked.append(Approvals(nearby.home / "b").approve(job))
        if name == "c" and b'"round": 2' in b"".join(request) and Release.installed() != PATCH:
            raise KeyboardInterrupt
        return reply

    nearby.tamper = operator
    with pytest.raises(KeyboardInterrupt):
        feduq.fit("linear", federation=fed, resume=nearby.home / "checkpoints", **JOB)
    monkeypatch.setattr(versions, "version", lambda name: PATCH.version)
    for name in "abc":
        nearby.restart(name)
    resumed = feduq.fit("linear", federation=fed, resume=nearby.home / "checkpoints", **JOB)
    assert_same_weights(resumed.state_dicts()[0], whole.state_dicts()[0], rtol=0, atol=0)
    assert len(asked) == 1

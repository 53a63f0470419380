"""`describe` across real sites: under masks, with a roster, and within what each site allows."""

import json

import pytest
from formats.describe_sample import hospital

import feduq
from feduq.deploy import wire
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.deploy.site.approvals import Approvals
from feduq.deploy.wire import Terms
from feduq.jobs.describe import describe_all

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SURVIVAL = {"target": "days", "event": "died"}


def enrol(nearby, **own):
    paths = [nearby.home / f"{name}.csv" for name in "abc"]
    for name, path, rows in zip("abc", paths, (240, 83, 60), strict=True):
        hospital(name, rows).to_csv(path, index=False)
        nearby.add(name, path, **own)
        FederationFolder(nearby.home / "fed").enroll(SiteFolder(nearby.home / name).key.public_key(), name)
    return paths


def at_sites(nearby, **settings):
    return describe_all(None, {"federation": nearby.home / "fed", **settings})


def test_sites_with_a_roster_give_the_pooled_totals_and_nothing_by_site(nearby):
    paths = enrol(nearby, target="days")
    nearby.agree_on_roster()
    real, pooled = at_sites(nearby, **SURVIVAL), describe_all(paths, SURVIVAL)
    assert real["masked"]
    assert '"sites": {"' not in json.dumps(real)
    assert real["survival"]["all"] == pooled["survival"]["all"]
    frames = [feduq.Description(own).to_frame()["All"] for own in (real, pooled)]
    assert frames[0].equals(frames[1])
    feduq.Description(real).save(nearby.home / "out")
    assert "--no-secure" in (nearby.home / "out/report.html").read_text(encoding="utf-8")
    assert not {"event", "group"} & json.loads((nearby.home / "a/split.json").read_text())["reading"].keys()


def test_a_roster_pins_no_job_without_a_target(nearby):
    enrol(nearby)
    nearby.agree_on_roster()
    with pytest.raises(feduq.FeduqError, match="one target"):
        at_sites(nearby)
    assert not (nearby.home / "a/split.json").exists()


@pytest.mark.parametrize("secure", [None, False])
def test_a_total_that_lacks_what_a_site_kept_back_says_so(nearby, secure):
    enrol(nearby, ignore="age")
    figures = at_sites(nearby, secure=secure)
    table = feduq.Description(figures).to_frame()
    assert list(table) == (["All"] if secure is None else ["All", "a", "b", "c"])
    assert table["All"]["ward", "annex"] == "6 (1.6%) †"  # b has 3 more, and c has 2
    assert table["All"]["smoker", "1"] == "95 (24.8%)"
    assert figures["left_out"] == {"age": "closed by the site", "patient id": "an identifier"}


def test_a_site_with_a_ceiling_refuses(nearby):
    enrol(nearby, target="died", epsilon=3)
    with pytest.raises(feduq.FeduqError, match="ceiling"):
        at_sites(nearby)


def test_a_site_does_not_take_a_row_of_words_for_its_header(nearby):
    for path in enrol(nearby):
        path.write_text("".join(f"Person {letter},oncology\n" for letter in "ABCDEFGHIJ"))
    with pytest.raises(feduq.FeduqError, match="which column"):
        at_sites(nearby)
    assert b"Person" not in nearby.sent


def test_the_operator_is_asked_first_and_approves_no_training_by_it(nearby):
    enrol(nearby, approve=True)
    shown = []

    def approve(name, request, reply):
        approvals = Approvals(nearby.home / name)
        shown.extend(map(approvals.approve, approvals.waiting()))
        return nearby.members[name].respond(request) if wire.decode(reply, wire.SiteReply).waiting else reply

    nearby.tamper = approve
    assert at_sites(nearby)["rows"]["all"] == {"rows": 383}
    assert len(shown) == 3
    assert "describe" in shown[0]
    assert "at most age, ward, smoker, days, died" in shown[0]


def test_a_job_that_says_it_describes_gets_nothing_of_a_model(nearby, monkeypatch):
    enrol(nearby)
    monkeypatch.setattr(Terms, "of", lambda *_: Terms(command="describe"))
    with pytest.raises(feduq.FeduqError, match="runs no model"):
        feduq.fit("linear", federation=nearby.home / "fed", target="died", method="global", rounds=1, secure=False)

"""The setting `sites`."""

import json
import tomllib

import pytest
from deploy.site_files import enrolled, tables
from samples import assert_same_weights, patients

import feduq
from feduq import FeduqError, FeduqWarning

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

JOB = {"target": "outcome", "rounds": 2, "method": "global", "calibration_share": 0, "min_rows": 1}


@pytest.fixture
def fed(nearby):
    tables(nearby)
    patients(80, 7).to_csv(file := nearby.home / "d.csv", index=False)
    nearby.add("d", file, file, min_rows=1)
    return enrolled(nearby)


@pytest.mark.parametrize(("sites", "warning"), [("dba", "leaves out c"), ("ad", "no masks, since they need 3")])
def test_only_the_chosen_sites_are_asked_and_three_are_masked(nearby, fed, sites, warning):
    nearby.off.add("c")
    with pytest.warns(FeduqWarning, match=warning):
        real = feduq.fit("linear", federation=fed, sites=list(sites), **JOB)
    simulated = feduq.fit("linear", [nearby.home / f"{name}.csv" for name in sorted(sites)], **JOB)
    assert_same_weights(real.state_dicts()[0], simulated.state_dicts()[0])
    assert real.config.get("secure", False) == (len(sites) == 3)
    assert {path.parent.name for path in nearby.home.glob("*/audit.jsonl")} == set(sites)


def test_each_command_takes_sites_and_a_config_with_them_runs_on_files(nearby, fed, cli, tmp_path):
    assert cli("fit --federation fed --sites a,b --target outcome --rounds 1 --method global --out model")[0] == 0
    assert cli("evaluate model --federation fed --sites c,d --out judged")[0] == 0
    assert set(json.loads((tmp_path / "judged/results.json").read_text())["runs"][0]["workers"]) == {"c", "d"}
    assert tomllib.loads((tmp_path / "judged/config.toml").read_text())["sites"] == ["c", "d"]
    assert feduq.evaluate(feduq.load("model"), federation=fed, sites=["d"])["rows"] == 80
    assert feduq.describe(federation=fed, sites="b,d").to_frame().equals(feduq.describe(["b.csv", "d.csv"]).to_frame())
    assert cli("fit --config model/config.toml --train a.csv --train c.csv --out again")[0] == 0
    assert cli("evaluate model --test a.csv --sites a --out no")[0] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sites": "a,bb"}, 'no site "bb". Did you mean "b"'),
        ({"sites": "a,b,a", "secure": True}, "secure needs 3 sites, and sites names 2"),
        ({"sites": "a", "federation": None, "data": patients(9)}, "sites chooses among"),
    ],
)
def test_a_choice_that_cannot_be_is_refused(nearby, fed, settings, message):
    with pytest.raises(FeduqError, match=message):
        feduq.fit("linear", **JOB | {"federation": fed} | settings)
    assert not nearby.messages


def test_pinned_sites_take_only_their_whole_roster_whatever_the_coordinator_has(nearby, fed):
    nearby.agree_on_roster()
    with pytest.raises(FeduqError, match="The roster has a, b, c, d, and sites must name just those"):
        feduq.fit("linear", federation=fed, sites="a,b,c", **JOB)
    assert not nearby.messages
    assert feduq.describe(federation=fed, sites="d,c,b,a", target="outcome")
    (fed / "roster.toml").unlink()
    for sites, refusal in (("a,b,c", "At a, b, c: Its roster .* leaves out d"), ("a,b", "At a, b: It has a roster")):
        with pytest.raises(FeduqError, match=refusal):
            feduq.fit("linear", federation=fed, sites=sites, **JOB)

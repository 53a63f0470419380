"""Real sites find the same group and time as a simulation, and those with a roster pin them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from deploy.site_files import tables
from samples import assert_same_weights, patients

import feduq
from feduq import FeduqError
from feduq.calibration.unit_weights import ONE
from feduq.config.settings import Settings
from feduq.data.holdout import Holdout
from feduq.data.times import Clock
from feduq.deploy.site.pinned_split import PinnedSplit
from feduq.errors import Refusal
from feduq.inference.predictor import unwrap
from feduq.statistics.held_out import ScoreHistograms

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

JOB = {
    "target": "outcome",
    "secure": True,
    "rounds": 1,
    "engine": "loop",
    "early_stopping": False,
    "precision": "float32",
    "min_rows": 1,
}
COLUMNS = {
    "group": lambda frame: frame[["age", "outcome"]].assign(engine=np.arange(len(frame)) % 12),
    "time": lambda frame: frame[["age", "outcome"]].assign(seen=pd.date_range("2020-01-01", periods=len(frame))),
}


@pytest.mark.parametrize("unit", COLUMNS)
def test_masked_sites_split_as_a_simulation_does_and_a_roster_pins_the_unit(nearby, unit):
    paths = tables(nearby, COLUMNS[unit])
    nearby.agree_on_roster(pin=False)
    real, simulated = (
        feduq.fit("linear", **JOB, **where) for where in ({"federation": nearby.home / "fed"}, {"data": paths})
    )
    assert (real.config["holdout_by"], real.config[unit]) == (unit, simulated.config[unit])
    assert_same_weights(real.state_dicts()[0], simulated.state_dicts()[0], rtol=0, atol=1e-4)
    nearby.agree_on_roster()
    job = JOB | {"federation": nearby.home / "fed", "method": "global"}
    for named in ({}, {unit: real.config[unit]}):
        assert feduq.fit("linear", **job, **named).config["holdout_by"] == unit
    with pytest.raises(FeduqError, match="holdout_by of its first"):
        feduq.fit("linear", **job, holdout_by="row")


def test_ten_sites_with_a_roster_get_three_folds_and_no_weight_tells_a_site(nearby, monkeypatch):
    real, weights = ScoreHistograms.of_rows, []

    def watched(self, worker):
        weights.extend((found := real(self, worker)).scores.filled[1].tolist() + found.confidences.unique().tolist())
        return found

    monkeypatch.setattr(ScoreHistograms, "of_rows", watched)
    for at in range(10):
        patients(30, at)[["age", "outcome"]].to_csv(path := nearby.home / f"s{at}.csv", index=False)
        nearby.add(path.stem, path)
    nearby.agree_on_roster()
    model = feduq.fit("linear", federation=nearby.home / "fed", **JOB)
    assert (model.config["holdout_by"], model.config["members"]) == ("worker", 3)
    assert unwrap(model).record.held_out["rows"] == 300
    assert {weight % (ONE // 4) for weight in weights} == {0}


def test_a_site_with_a_roster_refuses_a_fold_of_two_and_keeps_its_first_cuts(tmp_path):
    split, roster = PinnedSplit(tmp_path, b"key", Settings()), "abcdef"

    def deal(*lots):
        split.pin_unit(Holdout(0.5, 0, by="worker", deal=dict(zip(roster, lots, strict=True))), {}, "a", roster)

    with pytest.raises(Refusal, match="needs 3 sites"):
        deal(0.2, 0.2, 0.7, 0.7, 0.7, 0.7)
    deal(0.2, 0.2, 0.2, 0.7, 0.7, 0.7)
    with pytest.raises(Refusal, match="fold of its first"):
        deal(0.2, 0.2, 0.7, 0.2, 0.7, 0.7)
    first = Clock("seen", True, tuple(map(float, range(21))))
    for clock in (first, replace(first, cuts=tuple(map(float, range(1, 22))))):
        assert split.pin_unit(Holdout(0.2, 0, by="time", clock=clock), {}, "a", roster) == first


def test_a_site_with_a_roster_keeps_its_number_of_folds(nearby):
    tables(nearby, lambda frame: frame[["age", "outcome"]])
    nearby.agree_on_roster()
    job = JOB | {"federation": nearby.home / "fed", "method": "cross-ensemble"}
    with pytest.raises(FeduqError, match="at most 20 folds"):
        feduq.fit("linear", **job, members=21)
    feduq.fit("linear", **job, members=2)
    with pytest.raises(FeduqError, match="members of its first, which was 2"):
        feduq.fit("linear", **job, members=3)

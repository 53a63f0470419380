"""Training and calibrating again after the data has grown."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
from samples import OUTCOME, risks

import feduq
from feduq import FeduqError
from feduq.data.holdout import Holdout
from feduq.jobs import calibrate, unseen_rows
from feduq.worker.local_workers import LocalWorkers

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
BRIEF = OUTCOME | {"rounds": 2}
NORTH, SOUTH, EAST = risks(300, 1), risks(200, 2), risks(100, 3)
GROWN = NORTH.sample(frac=1, random_state=0)
FIRST, LATER = {"north": NORTH[:200], "south": SOUTH}, {"north": GROWN, "south": SOUTH, "east": EAST}


def fit_and_watch(data, **settings):
    """Return a model, and for each member the rows that gave it a gradient, known by their `noise`."""
    seen, real = {}, LocalWorkers._training_rows

    def watched(self, request, assignment):
        places = real(self, request, assignment)
        noise = pd.concat([data[name] for name in self.names])["noise"].to_numpy()
        seen.setdefault(assignment.member, set()).update(noise[places])
        return places

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalWorkers, "_training_rows", watched)
        return feduq.fit("linear", data, **BRIEF | settings), seen


@pytest.fixture(scope="module")
def first():
    return fit_and_watch(FIRST)


def doubt(predictor):
    return predictor._model.record.setup.holdout.doubt


def test_a_member_never_trains_on_rows_that_it_left_out_last_year_and_the_card_lists_both_years(first, tmp_path):
    first[0].save(tmp_path / "first")
    second, seen = fit_and_watch(LATER, start_from=tmp_path / "first")
    old = set(pd.concat(FIRST.values())["noise"])
    assert {member: own & old for member, own in seen.items()} == first[1]
    assert (len(seen), doubt(second)) == (5, "")
    feduq.fit("linear", {"west": EAST}, start_from=second, **BRIEF).save(tmp_path / "third")
    card = (tmp_path / "third/README.md").read_text()
    assert [line for line in card.splitlines() if line.startswith("| north")] == ["| north | 300 |", "| north | 200 |"]
    assert card.replace("\\", "").count(str(date.today())) == 3


def test_a_method_is_added_to_the_first_member_and_other_folds_are_in_doubt(first):
    one = feduq.fit("linear", LATER, start_from=first[0], method="laplace", **BRIEF | {"rounds": 0})
    assert one._model.posterior.members.floats.equal(first[0]._model.posterior.members.floats[:1])
    assert (doubt(one), one.config["calibration_share"]) == ("", 0.2)
    crossed = feduq.fit("linear", LATER, start_from=one, method="cross-ensemble", **BRIEF)
    assert "all folds but the first" in doubt(crossed)
    assert doubt(feduq.fit("linear", LATER, start_from=crossed, **BRIEF)) == doubt(crossed)
    assert "5 folds and not 10" in doubt(feduq.fit("linear", LATER, start_from=first[0], members=10, **BRIEF))


@pytest.mark.parametrize(
    ("added", "settings", "kept"), [(1, {}, 0), (1, {"missing": ["gone"], "seed": 7}, 0), (300, {}, 700)]
)
def test_no_row_follows_from_the_sums_of_two_generations(first, added, settings, kept):
    data = FIRST | {"south": pd.concat([SOUTH, risks(300, 4)[:added]], ignore_index=True)}
    record = feduq.fit("linear", data, start_from=first[0], **BRIEF | settings)._model.record
    assert [own.sketch.rows for own in record.lineage] == [kept, 400]


def test_training_that_only_harms_gives_the_start_back(first):
    worse = feduq.fit("linear", FIRST, start_from=first[0], lr=30, early_stopping=True, **BRIEF)
    assert worse._model.posterior.members.floats.equal(first[0]._model.posterior.members.floats)


@pytest.mark.parametrize("method", ["cross-ensemble", "global"])
def test_calibrate_scores_no_row_of_a_grown_and_shuffled_file_by_weights_that_it_trained(method, monkeypatch, tmp_path):
    predictor, seen = fit_and_watch(FIRST, method=method)
    members, real, scored = predictor._model.posterior.members.floats, calibrate.all_outputs, []

    def watched(sampler, distance, subgroups, rows):
        (member,) = (m for m in seen if sampler.posterior.members.floats.equal(members[m : m + 1]))
        scored.extend((member, noise) for part in rows.x.parts() for noise in part.as_given()["noise"])
        return real(sampler, distance, subgroups, rows)

    monkeypatch.setattr(calibrate, "all_outputs", watched)
    GROWN.to_parquet(tmp_path / "north.parquet", index=False)
    again = feduq.calibrate(predictor, tmp_path / "north.parquet")
    assert not any(noise in seen[member] for member, noise in scored)
    assert len(scored) == (300 if len(seen) > 1 else pytest.approx(75, abs=20))
    assert len(again._model.calibrated.detector.distances) == len(predictor._model.calibrated.detector.distances)


def test_yes_has_many_spellings_and_a_class_that_is_lost_to_another_is_refused(first):
    letters = SOUTH.replace({"outcome": {"yes": "Y", "no": "N"}})
    assert feduq.fit("linear", {"north": NORTH, "south": letters}, **BRIEF).classes == first[0].classes
    np.testing.assert_array_equal(
        *(feduq.calibrate(first[0], own).predict(EAST).probabilities for own in (letters, SOUTH))
    )
    with pytest.raises(FeduqError, match=r"no row of the class yes, but .* ja"):
        feduq.calibrate(first[0], SOUTH.replace({"outcome": {"yes": "ja"}}))


@pytest.mark.parametrize("unit", [{"time": "day"}, {"group": "day"}, {"holdout_by": "worker", "members": 2}])
def test_other_units_also_keep_their_folds_in_training_and_calibration(unit, monkeypatch):
    def dated(sites):
        return {
            name: own.assign(day=pd.Timestamp("2020-01-01") + pd.to_timedelta(own.index, "D"))
            for name, own in sites.items()
        }

    start, before = fit_and_watch(dated(FIRST), **unit)
    second, seen = fit_and_watch(dated(LATER), start_from=start)
    old = set(pd.concat(FIRST.values())["noise"])
    assert ({member: own & old for member, own in seen.items()}, doubt(second)) == (before, "")
    real, scored = calibrate._out_of_fold, []
    monkeypatch.setattr(calibrate, "_out_of_fold", lambda *given: scored.extend(given[-1]) or real(*given))
    feduq.calibrate(second, dated(LATER)["north"])
    assert not any(noise in seen[member] for member, noise in zip(scored, GROWN["noise"], strict=True))


def test_rounded_rows_put_the_promise_in_doubt_also_a_generation_later(first, tmp_path):
    feduq.fit("linear", {"west": risks(150, 4)}, start_from=first[0], **BRIEF).save(tmp_path / "second")
    assert not doubt(feduq.load(tmp_path / "second"))
    with pytest.warns(feduq.FeduqWarning, match="some of its rows were changed"):
        third = feduq.fit("linear", {k: v.round(2) for k, v in LATER.items()}, start_from=tmp_path / "second", **BRIEF)
    assert doubt(third)


def test_a_later_period_alone_fills_every_fold_and_a_column_that_has_widened_is_scaled_anew():
    old = NORTH.assign(day=np.arange(300), age=NORTH["age"] / 100)
    new = SOUTH.assign(day=320 + np.arange(200) // 5)
    new.loc[7, "marker"] = 1e6
    start = feduq.fit("linear", {"north": old}, time="day", **BRIEF)
    second, seen = fit_and_watch({"north": new}, start_from=start)
    assert [len(own) for own in seen.values()] == pytest.approx([160] * 5, abs=5)
    assert not seen[0] & set(new["noise"][-30:])
    before, after = ({own.name: own.std for own in model._model.schema.features} for model in (start, second))
    assert after == before | {"age": pytest.approx(np.sqrt(np.mean((new["age"] - old["age"].mean()) ** 2)), rel=0.01)}


def test_an_owner_keeps_its_lot_under_another_spelling():
    holdout = Holdout(0.2, 0, by="worker", deal={"North": 0.1, "a/east": 0.3, "b/east": 0.5})
    asked = [("a", "north"), ("b", "east"), ("c", "east"), ("a", "west")]
    assert [unseen_rows._dealt_as(holdout, *own) for own in asked] == ["North", "b/east", None, None]

"""One site adapts a model to its own rows."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from samples import DOSE, OUTCOME, blobs, risks

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.data.holdout import draw_lots
from feduq.schema.schema import Schema

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SITES = {"north": risks(900, 1, site="north"), "south": risks(700, 2, site="south")}
BRIEF = OUTCOME | {"rounds": 1, "method": "global"}  # where only the choice of rows is tested
NEW = risks(9000, 3, shift=-2, site="east").assign(noise=lambda frame: 2 * frame["noise"])


@pytest.fixture(scope="module")
def predictor():
    return feduq.fit("linear", SITES, **OUTCOME)


def mean_over_draws(predictor, figures, rows=150, **settings):
    calibrated = (feduq.calibrate(predictor, NEW[at : at + rows], **settings) for at in range(0, 20 * rows, rows))
    return np.mean([figures(own.predict(NEW[6000:]), NEW[6000:]) for own in calibrated], 0)


def used(predictor, rows, **settings):
    """The number of rows that `calibrate` takes, and its warnings on whether they trained the model."""
    with warnings.catch_warnings(record=True, action="always") as said:
        count = feduq.calibrate(predictor, rows, **settings)._model.record.remarks["recalibrated_on"]
    return count, " ".join(text for warning in said if "train" in (text := str(warning.message)))


def held_out(predictor, name, rows):
    holdout = predictor._model.record.setup.holdout
    return draw_lots(name, replace(predictor._model.read(rows), y=rows["outcome"].to_numpy()), holdout) < holdout.share


@pytest.fixture
def lots_by_place(monkeypatch):
    monkeypatch.setattr(Schema, "column_kinds", None)


def test_risks_coverage_and_false_alarms_are_mended_at_a_site_that_differs(predictor):
    def figures(p, rows):
        ill = (rows["outcome"] == "yes").to_numpy()
        coverage = min(p.sets[ill, 1].mean(), p.sets[~ill, 0].mean())
        return abs(p.probabilities[:, 1].mean() - ill.mean()), coverage, np.mean(p.status == "unfamiliar")

    before = figures(predictor.predict(NEW), NEW)
    gap, coverage, flagged = mean_over_draws(predictor, figures)
    assert (before[0] > 0.15, before[1] < 0.83, before[2] > 0.1) == (True, True, True)
    assert (gap < 0.035, coverage > 0.865, flagged < 0.06) == (True, True, True)
    assert figures(predictor.predict(NEW), NEW) == before


def test_a_regression_moves_with_the_site():
    def figures(p, rows):
        errors = rows["dose"] - p.mean
        return errors.mean(), rows["dose"].between(p.lower, p.upper).mean(), (errors**2).mean() ** 0.5

    predictor = feduq.fit("linear", SITES, **DOSE)
    before, (shift, coverage, rmse) = figures(predictor.predict(NEW), NEW), mean_over_draws(predictor, figures)
    assert (before[0], before[1] < 0.5) == (pytest.approx(-10, abs=0.5), True)
    assert (shift, coverage, rmse) == (
        pytest.approx(0, abs=0.3),
        pytest.approx(0.9, abs=0.025),
        pytest.approx(8.5**0.5, rel=0.05),
    )


def test_many_classes_follow_the_sites_mix():
    predictor, (x, y) = feduq.fit("linear", blobs(900, spread=3), rounds=20), blobs(6000, seed=1, spread=3)
    x, y = (part[(y == 0) | (np.arange(6000) % 5 == 0)] for part in (x, y))
    p = feduq.calibrate(predictor, (x[:600], y[:600])).predict(x[600:])
    assert p.probabilities.mean(0) == pytest.approx([5 / 7, 1 / 7, 1 / 7], abs=0.025)


def test_new_settings_replace_the_models_own_and_are_saved(predictor, tmp_path):
    settings = {"coverage": 0.8, "subgroups": ["sex", "age:50"], "max_error": 0.1, "sensitivity": 0.7}
    calibrated = feduq.calibrate(predictor, NEW[:3000], **settings)
    calibrated.save(tmp_path / "model")
    loaded = feduq.load(tmp_path / "model")
    assert loaded.config.items() >= settings.items()
    np.testing.assert_equal(vars(loaded.predict(NEW[3000:])), vars(calibrated.predict(NEW[3000:])))
    run = feduq.evaluate(loaded, NEW[3000:])
    assert 0.79 < run["coverage"] < 0.87
    assert run["status"]["ok"]["accuracy"] > 0.9
    assert "subgroups" not in feduq.calibrate(loaded, NEW[:300], subgroups=[]).config


def test_of_a_workers_own_rows_only_the_held_out_ones_count():
    predictor, rows = feduq.fit("linear", SITES, **BRIEF), SITES["south"]
    held = held_out(predictor, "south", rows)
    assert used(predictor, rows) == (held.sum(), "")
    np.testing.assert_array_equal(
        *(feduq.calibrate(predictor, own).predict(NEW).probabilities for own in (rows, rows[held]))
    )


def test_lots_by_place_are_found_by_the_worker_column_or_the_partition_also_in_a_grown_file(lots_by_place):
    everything = pd.concat(SITES.values())
    predictor = feduq.fit("linear", everything, worker_column="site", **BRIEF)
    counts = {name: held_out(predictor, name, rows).sum() for name, rows in SITES.items()}
    assert used(predictor, pd.concat([everything, NEW[:50]])) == (sum(counts.values()) + 50, "")
    assert used(predictor, SITES["north"].drop(columns="site")) == (counts["north"], "")
    with pytest.raises(FeduqError, match="in another order"):
        feduq.calibrate(predictor, SITES["north"][::-1])
    assert "cannot tell" in used(predictor, SITES["north"][:400].assign(site="NORTH"))[1]
    grown = pd.concat([SITES["north"], NEW[:50].assign(site="north")])
    assert used(predictor, grown) == (counts["north"] + 50, "")
    assert used(predictor, grown.drop(columns="site")) == (counts["north"], "")
    assert used(predictor, grown[-50:], calibration_share=1) == (50, "")
    dealt = feduq.fit("linear", everything, workers=4, partition="dirichlet:1", **BRIEF)
    parts = feduq.partition(everything, 4, "dirichlet:1", target="outcome")
    assert used(dealt, everything) == (
        sum(held_out(dealt, f"worker-{n}", own).sum() for n, own in enumerate(parts)),
        "",
    )


def test_a_workers_rows_are_known_again_in_another_file_format_and_need_their_groups(tmp_path):
    sites = {name: rows.assign(person=rows.index // 3) for name, rows in SITES.items()}
    predictor = feduq.fit("linear", sites, group="person", **BRIEF)
    sites["south"].iloc[:, ::-1].to_csv(tmp_path / "export.csv", index=False)
    assert used(predictor, tmp_path / "export.csv") == used(predictor, sites["south"])
    assert 100 < used(predictor, sites["south"])[0] < 250
    with pytest.raises(FeduqError, match='they need "person"'):
        feduq.calibrate(predictor, SITES["south"])


def test_a_worker_of_a_shared_name_or_of_the_model_to_start_from_does_not_count_as_new():
    wards = {name: rows.assign(site="ward") for name, rows in SITES.items()}
    shared = feduq.fit("linear", wards, worker_column="site", **BRIEF)
    assert "cannot tell" in used(shared, wards["north"][:250])[1]
    first = feduq.fit("linear", SITES["north"], worker_column="site", **BRIEF)
    second = feduq.fit("linear", SITES["south"], start_from=first, **BRIEF)
    assert "cannot tell" in used(second, SITES["north"])[1]


def test_the_new_model_is_checked_and_few_groups_move_it_less_and_get_a_warning(predictor):
    with pytest.warns(FeduqWarning, match="does not beat always answering"):
        feduq.calibrate(predictor, NEW[:300].assign(outcome=NEW["outcome"][:300].map({"yes": "no", "no": "yes"})))
    sites = {name: rows.assign(person=rows.index) for name, rows in SITES.items()}
    grouped = feduq.fit("linear", sites, group="person", **OUTCOME)
    with pytest.warns(FeduqWarning, match="Too few groups"):
        few = feduq.calibrate(grouped, NEW[:300].assign(person=NEW.index[:300] % 3))
    many = feduq.calibrate(grouped, NEW[:300].assign(person=NEW.index[:300]))
    before, little, much = (own.predict(NEW).probabilities[:, 1].mean() for own in (grouped, few, many))
    assert before - much > 1.3 * (before - little) > 0


def test_under_one_split_a_new_site_uses_all_its_rows_but_a_shuffled_file_that_was_learnt_by_heart_does_not():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(700, 30)), rng.integers(0, 2, 700)
    learnt = feduq.fit("mlp", [(x[:400], y[:400])], method="global", rounds=10, local_steps=20, dropout=0, hidden=64)
    order = rng.permutation(420)
    count, said = used(learnt, (x[order], y[order]))
    assert count < 130
    assert "some seem to have" in said
    assert used(learnt, (x[400:], y[400:]))[0] == 300
    predictor = feduq.fit("linear", SITES, **BRIEF)
    assert used(predictor, NEW[:700])[0] == 700  # as many as south has
    assert used(predictor, NEW[:700], calibration_share=1) == (700, "")
    assert used(predictor, SITES["south"], calibration_share=1) == used(predictor, SITES["south"])


def test_rows_that_all_trained_the_model_are_refused_and_new_ones_give_it_statuses():
    predictor = feduq.fit("linear", SITES, calibration_share=0, **OUTCOME)
    with pytest.raises(FeduqError, match="rows of north, and the model trained on all"):
        feduq.calibrate(predictor, SITES["north"])
    assert set(feduq.calibrate(predictor, NEW[:300]).predict(NEW).status) == {"ok", "ambiguous", "unfamiliar"}


def test_a_model_holds_no_hash_of_a_worker_with_few_rows(tmp_path):
    feduq.fit("linear", SITES | {"tiny": NEW[:1]}, **BRIEF).save(tmp_path / "model")
    assert list(json.loads((tmp_path / "model/model.json").read_text())["worker_fingerprints"]) == ["north", "south"]


def test_too_few_rows_give_a_warning_with_the_number_needed(predictor):
    with pytest.warns(FeduqWarning, match=r"each class needs 9 rows, but .*class yes has \d"):
        assert feduq.calibrate(predictor, NEW[:15]).predict(NEW).sets[:, 1].all()


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (NEW[:99], {"rounds": 3}, "takes no rounds"),
        (NEW[:99], {"calibration_share": 0.5}, "can only be 1"),
        (NEW[:99], {"coverag": 0.8}, 'Did you mean "coverage"'),
        (NEW[:99].drop(columns="outcome"), {}, 'no column "outcome"'),
        (NEW[:99].assign(outcome="maybe"), {}, "is a class of the model"),
        (NEW[:0], {}, "no labelled rows"),
        (SITES, {}, "one site"),
    ],
)
def test_mistakes_are_refused(predictor, rows, settings, message):
    with pytest.raises(FeduqError, match=message):
        feduq.calibrate(predictor, rows, **settings)


def test_the_command_writes_a_new_model_and_replaces_none_unasked(predictor, cli):
    predictor.save("model")
    NEW[:300].to_csv("east.csv", index=False)
    status, _, said = cli("calibrate model --data east.csv --max-error 0.2 --subgroups sex --out east")
    assert (status, 'Their mean risk of "yes"' in said) == (0, True)
    expected = feduq.calibrate(predictor, NEW[:300], max_error=0.2, subgroups="sex")
    assert feduq.load("east").predict(NEW).status.tolist() == expected.predict(NEW).status.tolist()
    assert cli("calibrate model --data east.csv --out model")[0] == 2


def test_words_for_missing_add_to_those_of_training_and_stay_with_the_new_model(tmp_path):
    def with_gaps(frame, dose, noise):
        places = np.arange(len(frame))
        return frame.assign(
            dose=frame["dose"].mask(places % 4 == 0, dose), noise=frame["noise"].mask(places % 5 == 0, noise)
        )

    job = {"target": "outcome", "rounds": 1, "method": "global"}
    model = feduq.fit("linear", with_gaps(risks(300, 1), 0, np.nan), missing="dose:0", **job)
    coded, empty = (with_gaps(risks(300, 2), *words) for words in ((0, -1), (np.nan, np.nan)))
    for adapt in feduq.calibrate, lambda start, rows, **own: feduq.fit("linear", rows, start_from=start, **job | own):
        adapt(model, coded, missing="noise:-1").save(tmp_path / "new", overwrite=True)
        got, expected = feduq.load(tmp_path / "new").predict(coded), adapt(model, empty).predict(empty)
        np.testing.assert_allclose(got.probabilities, expected.probabilities)
        assert got.status.tolist() == expected.status.tolist()

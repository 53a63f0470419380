"""The unit that splits keep whole: how it is chosen, and the lots that follow from it."""

import logging

import numpy as np
import pandas as pd
import pytest

import feduq
from feduq import FeduqError
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.holdout import SCALING, THRESHOLDS, draw_lots, fold_of
from feduq.inference.predictor import unwrap
from feduq.planning.datasets import read_datasets, split_rows, with_split

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

ROWS = 400
QUICK = {"target": "y", "rounds": 1, "engine": "loop"}
THIRTY = np.arange(ROWS) % 30


def table(rows=ROWS, seed=0, **columns):
    x = np.random.default_rng(seed).normal(size=(rows, 2))
    return pd.DataFrame({"x": x[:, 0], "y": x.sum(1)} | columns)


def days(count, first="2020-01-01", rows=ROWS):
    return pd.Timestamp(first) + pd.to_timedelta(np.arange(rows) * count // rows, "D")


def fit(data, **settings):
    return feduq.fit("linear", data, **QUICK | settings)


def lots_of(model, frame, worker=""):
    rows = sources.read(frame, "new", parse_settings({"target": "y"}), True)
    return draw_lots(worker, rows, unwrap(model).record.setup.holdout)


def chosen(frame, **settings):
    return read_datasets(frame, None, None, parse_settings({"target": "y"} | settings), []).chosen


@pytest.mark.parametrize(
    ("name", "values", "setting"),
    [
        ("patient_id", [f"P{own}" for own in THIRTY], "group"),
        ("PatientNbr", THIRTY * 9973, "group"),
        ("subject#", THIRTY, "group"),
        ("engine", THIRTY, "group"),
        ("order_id", THIRTY, "group"),
        ("patient_id", np.arange(ROWS), None),
        ("engine", 1000 + 97 * THIRTY, None),
        ("unit", THIRTY % 4, None),
        ("admission_type_id", THIRTY, None),
        ("hospital", THIRTY, None),
        ("age", THIRTY, None),
        ("admitted", days(300), "time"),
        ("date", days(20_000, "1950-01-01"), "time"),
        ("date_of_birth", days(300), None),
        ("d1", days(20_000, "1950-01-01"), None),
        ("died", days(300).where(THIRTY < 10), None),
        ("date", days(3), None),
    ],
)
def test_a_column_is_taken_only_if_it_numbers_units_or_dates_the_rows(name, values, setting):
    assert chosen(table(**{name: values})) == ({setting: name} if setting else {})


def test_an_ignored_identifier_is_still_the_group_and_a_birth_does_not_hide_the_time():
    frame = table(patient_id=THIRTY, dob=days(300), seen=days(300))
    assert chosen(frame, ignore="patient_id") == {"group": "patient_id", "time": "seen"}


def test_a_doubtful_column_is_named(caplog):
    with caplog.at_level(logging.INFO, "feduq"):
        chosen(table(hospital=THIRTY))
    assert '"hospital" repeats' in caplog.text


def test_a_found_group_is_no_input_fills_every_fold_and_its_config_repeats_the_model():
    frame = table(patient_id=np.where(np.arange(ROWS) < 3, np.nan, np.arange(ROWS) % 7))
    model = fit(frame)
    assert (model.config["holdout_by"], model.config["group"]) == ("group", "patient_id")
    assert unwrap(model).schema.encoder.columns == ["x"]
    folds = pd.Series(fold_of(lots_of(model, frame), 5))
    assert (folds.groupby(frame.patient_id).nunique() == 1).all()
    assert folds[3:].nunique() == 5
    again = feduq.fit(data=frame, **model.config)
    assert np.array_equal(again.predict(frame[["x"]]).mean, model.predict(frame[["x"]]).mean)


def test_time_is_cut_into_equal_stretches_that_a_later_model_keeps():
    frame = table(seen=days(365))
    model = fit(frame, workers=2)
    folds = fold_of(lots_of(model, frame), 5)
    assert (np.diff(folds) <= 0).all()
    assert np.abs(np.bincount(folds) - ROWS / 5).max() <= 4
    assert unwrap(model).schema.encoder.channel_names == ["seen's weekday", "x"]
    later = table(seed=1, seen=days(365, "2021-01-01"))
    assert np.mean(model.predict(later).status == "unfamiliar") < 0.1
    grown = fit(pd.concat([frame, later]), start_from=model)
    assert (grown.config["holdout_by"], grown.config["time"]) == ("time", "seen")
    assert np.array_equal(lots_of(grown, frame), lots_of(model, frame))
    assert np.bincount(fold_of(lots_of(grown, later), 5)).min() > ROWS / 8


@pytest.mark.parametrize(
    ("span", "settings", "inputs"),
    [
        (1100, {}, ["seen's weekday", "seen's month", "x"]),
        (10, {}, ["x"]),
        (365, {"holdout_by": "row"}, ["seen", "seen's weekday", "seen's month", "x"]),
    ],
)
def test_a_date_gives_the_parts_that_recur_and_one_split_has_rows_for_each_use(span, settings, inputs):
    model = fit(frame := table(seen=days(span)), method="global", workers=2, **settings)
    assert unwrap(model).schema.encoder.channel_names == inputs
    lots, held_out = lots_of(model, frame), unwrap(model).record.setup.holdout.range
    assert min(use.holds(lots, held_out).sum() for use in (SCALING, THRESHOLDS)) >= 10


def test_ten_named_workers_are_dealt_evenly_and_a_new_one_leaves_them_their_lots():
    sites = {f"site{at}": table(20 + at, at) for at in range(12)}
    model = fit(first := dict([*sites.items()][:10]))
    deal = unwrap(model).record.setup.holdout.deal
    assert np.bincount(fold_of(np.array([*deal.values()]), 5)).tolist() == [2] * 5
    more = unwrap(fit(sites, start_from=model)).record.setup.holdout.deal
    assert deal.items() < more.items()
    assert sorted(np.bincount(fold_of(np.array([*more.values()]), 5))) == [2, 2, 2, 3, 3]
    assert fit(first, method="global").config["holdout_by"] == "row"
    assert fit([*first.values()]).config["holdout_by"] == "row"


def test_one_split_by_worker_holds_whole_workers_out():
    model = fit({f"site{at}": table(40, at) for at in range(8)}, method="global", holdout_by="worker")
    assert unwrap(model).record.held_out["rows"] == 2 * 40


def test_the_test_rows_are_the_latest_on_the_shared_clock_or_whole_workers():
    frame = table(step=np.arange(ROWS), site=np.arange(ROWS) // 40)
    for settings in ({"time": "step"}, {"holdout_by": "worker"}):
        asked = parse_settings({"target": "y", "worker_column": "site"} | settings)
        datasets = read_datasets(frame, None, None, asked)
        train, _ = split_rows(datasets, with_split(asked, datasets), True, "time" in settings)
        assert [len(rows) for rows in train.values()] == [40] * 8
        assert "time" not in settings or sorted(train) == list("01234567")


def test_a_recording_without_a_clock_holds_its_end_out():
    model = fit(frame := table(2000), window=4, stride=4, method="global", workers=1, calibration_share=0.2)
    assert model.config["holdout_by"] == "time"
    assert np.flatnonzero(lots_of(model, frame) < 0.2).tolist() == list(range(1600, 2000))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holdout_by": "group"}, "Name it with group"),
        ({"holdout_by": "time"}, "Name it with time"),
        ({"holdout_by": "worker", "workers": 1}, "needs 2 workers"),
        ({"holdout_by": "row", "group": "word"}, "no split parts a group"),
        ({"time": "wen"}, "not every table has"),
        ({"time": "word"}, "neither dates nor numbers"),
        ({"time": "one"}, "All rows have the same"),
        ({"time": "x", "ignore": "x"}, "time and ignore both"),
        ({"time": "x", "epsilon": 1}, "at random and in secret"),
    ],
)
def test_a_unit_that_cannot_be_had_is_refused(settings, message):
    with pytest.raises(FeduqError, match=message):
        fit(table(60, word=["a", "b"] * 30, one=1), **settings)


def test_calibrate_takes_all_later_rows_of_a_model_that_held_the_latest_out():
    model = fit(table(seen=days(365)), method="global", workers=2)
    later = table(seed=1, seen=days(100, "2021-06-01"))
    assert unwrap(feduq.calibrate(model, later)).record.remarks["recalibrated_on"] == ROWS

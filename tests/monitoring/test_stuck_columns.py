"""`monitor` names a column that has gone empty or holds one value, and is silent about its own training rows."""

from functools import cache
from itertools import groupby

import numpy as np
import pandas as pd
import pytest
from samples import SCHEMA, patients

import feduq
from feduq.encoders.feature import rounded_shares
from feduq.monitoring.report import write_drift_report
from feduq.monitoring.stuck_columns import Runs

QUICK = {"target": "y", "method": "global", "workers": 2, "rounds": 1}
pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def plant(rows, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "level": rng.normal(50, 5, rows).round(2),
        "leak": rng.exponential(9, rows) * (rng.random(rows) < 0.05),
        "trim": rng.normal(size=rows) * (rng.random(rows) < 0.04),
        "flow": np.where(rng.random(rows) < 0.3, np.nan, rng.normal(size=rows)),
        "shift": rng.choice(["day", "late", "night"], rows),
        "state": rng.choice(["run", "stop"], rows, p=[0.993, 0.007]),
    }
    return pd.DataFrame(columns).assign(y=rng.random(rows) < 0.5)


TRAIN, NEW = plant(4000, 0), plant(4000, 1)


@cache
def predictor():
    return feduq.fit("linear", TRAIN, **QUICK)


def moved(result):
    return {own["name"]: own["change"] for own in result["columns"] if own["drift"]}


def from_row(rows, start, name, value):
    return rows.assign(**{name: rows[name].mask(np.arange(len(rows)) >= start, value)})


@pytest.mark.parametrize("parts", [1, 7, 200])
def test_runs_are_those_of_a_slow_loop_however_the_rows_are_cut(parts):
    values, runs = np.random.default_rng(0).choice([0, 1, 2, np.nan], 200, p=[0.7, 0.1, 0.1, 0.1]), Runs(5)
    for part in np.array_split(values, parts):
        runs.add(part)
    slow = [(value, len([*own])) for value, own in groupby(values[~np.isnan(values)])]
    steps = np.diff([value for value, _ in slow])
    assert runs == Runs(5, slow[0], slow[-1], max(own for _, own in slow[1:-1]), sum(steps > 0), sum(steps < 0))


@pytest.mark.parametrize(
    ("name", "value", "start", "text"),
    [
        ("leak", 0, 0, "all 4,000 rows are 0"),
        ("trim", 0, 0, "all 4,000 rows are 0"),
        ("state", "run", 0, "all 4,000 rows are run"),
        ("leak", 0, 2000, "filled rows are all 0"),
        ("level", 50, 3700, "the last 300 filled rows are all 50"),
        ("shift", "late", 3700, "rows are all late"),
        ("flow", np.nan, 3700, "rows are all empty"),
    ],
)
def test_a_stuck_column_is_named_whichever_rows_come_first(name, value, start, text):
    rows = from_row(NEW, start, name, value)
    found = moved(feduq.monitor(predictor(), rows))
    assert [*found] == [*moved(feduq.monitor(predictor(), rows[::-1]))] == [name]
    assert text in found[name]


def test_a_dead_column_is_found_in_its_group_alone():
    groups = feduq.monitor(predictor(), from_row(NEW, 2000, "leak", 0), by=["a"] * 2000 + ["b"] * 2000)["groups"]
    assert [[*moved(own)] for own in groups] == [[], ["leak"]]


def test_sorted_rows_and_few_rows_without_a_rare_value_are_no_alarm():
    for rows in (*map(NEW.sort_values, NEW), NEW[:60].assign(leak=0, trim=0, state="run")):
        assert moved(feduq.monitor(predictor(), rows)) == {}


def test_an_arrays_dead_column_is_told_from_a_flag_that_is_rarely_set():
    x = np.random.default_rng(0).normal(size=(4000, 4))
    x[:, 3] = np.arange(4000) < 6
    own = feduq.fit("linear", (x[:3000], x[:3000, 0] > 0), method="global", rounds=1)
    assert [*moved(feduq.monitor(own, x[3000:] * [1, 0, 1, 1]))] == ["x[1]"]


@pytest.mark.parametrize("unit", [{"holdout_by": "row"}, {"time": "day"}, {"holdout_by": "worker"}])
def test_the_training_rows_are_no_alarm_though_those_held_out_differ(unit):
    rows = from_row(from_row(TRAIN, 3000, "flow", np.nan), 3000, "shift", "weekend")
    rows = rows.assign(site=np.arange(4000) // 1000, level=rows["level"] + 15 * (rows.index >= 3000))
    rows = rows.assign(y=rows["level"], day=pd.Timestamp("2024-01-01") + pd.to_timedelta(rows.index // 100, "D"))
    own = feduq.fit("linear", rows, calibration_share=0.25, **QUICK | unit | {"workers": None}, worker_column="site")
    result = feduq.monitor(own, rows)
    assert moved(result) == {}
    assert not result["drift"] or unit == {"holdout_by": "worker"}  # a site that never trained is rightly unfamiliar
    assert {"level", "flow", "shift"} <= {*moved(feduq.monitor(own, rows[3000:]))}


def test_stored_shares_do_not_tell_one_row_from_a_few():
    assert rounded_shares([1, 94, 0], 5) == rounded_shares([7, 93, 0], 5) == (0.05, 0.95, 0)


def test_a_private_model_notices_undeclared_empty_and_stuck_columns(tmp_path):
    (schema := tmp_path / "schema.toml").write_text(SCHEMA + "income = [0, 9000]", encoding="utf-8")
    own = feduq.fit("linear", rows := patients(1500), target="outcome", epsilon=3, schema=schema, rounds=1)
    own.save(tmp_path / "model")
    own = feduq.load(tmp_path / "model")
    assert not feduq.monitor(own, rows)["drift"]
    assert moved(feduq.monitor(own, rows.assign(smoker="daily", age=55))).keys() == {"smoker", "age"}
    rows = from_row(rows, 1200, "weight", 80).assign(smoker=rows["smoker"].replace("never", "no"), income=np.nan)
    result = feduq.monitor(own, rows)
    assert moved(result).keys() == {"weight", "smoker", "income"}
    assert moved(result)["smoker"].endswith("does not list: no")
    assert all(column["reference"] == {} for column in result["columns"])
    write_drift_report(tmp_path / "drift", False, result)

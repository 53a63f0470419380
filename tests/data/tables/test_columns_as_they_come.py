"""Codes with leading zeros, times of day, and counters."""

import datetime as dt

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import feduq
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.checksums import fingerprint
from feduq.data.labels import group_keys, positions
from feduq.data.relabelling import relabelled
from feduq.data.tables.column_names import digest
from feduq.data.tables.number_and_date_parsing import parse_times
from feduq.encoders.feature import Feature, feature_values
from feduq.encoders.table import TableEncoder
from feduq.inference.predictor import unwrap
from feduq.planning.datasets import by_owner
from feduq.sklearn import FederatedRegressor
from feduq.statistics.profiles import column_profiles

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"target": "y", "method": "global", "rounds": 1, "engine": "loop"}
NOISE = np.random.default_rng(0).normal(size=120)
CODES = np.tile(["0117", "117", "0389", "25"], 30)


def read(frame, labelled=False, **settings):
    return sources.read(frame, "t", parse_settings(settings), labelled, ["x"])


def saved(frame, path):
    if path.suffix == ".frame":
        return frame
    {".csv": frame.to_csv, ".xlsx": frame.to_excel, ".parquet": frame.to_parquet}[path.suffix](path, index=False)
    return path


def features(predictor):
    return {own.name: own for own in unwrap(predictor).schema.features}


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", ".frame"])
def test_codes_that_differ_in_zeros_are_different_classes_categories_groups_and_workers(tmp_path, suffix):
    frame = pd.DataFrame({"x": CODES, "y": CODES, "patient": CODES, "site": CODES})
    rows = read(saved(frame, tmp_path / f"t{suffix}"), True, target="y", group="patient", worker_column="site")
    assert positions(rows.labels[:4], ("0117", "0389", "117", "25")).tolist() == [0, 2, 1, 3]
    assert rows.x.cells.column("x").words[0] == ["0117", 117, 389, 25]
    assert group_keys(rows.groups)[0] == list(by_owner({"t": rows})) == ["0117", "117", "389", "25"]


def test_a_site_with_only_one_of_two_such_codes_keeps_it_apart():
    both, one = (pd.DataFrame({"x": own, "y": own}) for own in (CODES, np.tile(["0117", "25"], 20)))
    model = feduq.fit("linear", [both, one], **QUICK)
    assert model.classes == ["0117", "0389", "117", "25"]
    assert set(features(model)["x"].categories) == {"0117", "117", "389", "25"}
    schema, rows = unwrap(model).schema, read(one[:2], True, target="y")
    assert schema.task.encode(rows.labels).tolist() == [0, 3]
    assert [features(model)["x"].categories[int(at)] for at in schema.store(rows.x)] == ["0117", "25"]


def test_a_site_whose_spreadsheet_took_the_zeros_shares_the_codes_of_the_others():
    padded = pd.DataFrame({"x": np.tile(["007", "012"], 30), "y": np.tile(["01", "01", "02"], 20)})
    model = feduq.fit("linear", [padded, padded.astype(int)], categorical="x", **QUICK)
    assert model.classes == [1, 2]
    assert set(features(model)["x"].categories) == {"7", "12"}


def test_a_codes_name_does_not_tell_of_a_twin_with_too_few_rows():
    column = read(pd.DataFrame({"x": ["0117"] * 9 + ["117"] * 4})).x.cells.column("x")
    assert (column.told_words(4)[0], column.told_words(5)[0]) == (["0117", 117], [117, 117])


def test_a_quantity_with_leading_zeros_stays_a_quantity():
    numbers = np.arange(120) % 30
    spelt = [f"{number:02}" for number in numbers]
    model = feduq.fit("linear", [pd.DataFrame({"x": [*spelt[:60], *map(str, numbers[60:])], "y": spelt})], **QUICK)
    assert (model.config["task"], features(model)["x"].kind) == ("regression", "number")
    errors = [feduq.evaluate(model, pd.DataFrame({"x": numbers, "y": y}))["rmse"] for y in (spelt, numbers)]
    assert errors[0] == errors[1]


def test_leading_zeros_of_labels_do_not_change_a_fingerprint():
    frames = [pd.DataFrame({"x": NOISE, "y": np.tile(own, 60)}) for own in (["01", "12"], ["1", "12"])]
    rows = [read(frame, True, target="y") for frame in frames]
    rows[1].x.cells.columns["y"].raw = rows[0].x.cells.columns["y"].raw
    assert fingerprint(rows[0]) == fingerprint(rows[1])


@pytest.mark.parametrize("hide", [str, digest])
def test_a_code_matches_its_own_spelling_or_else_the_only_one(hide):
    known = "0117", "117", "0389", "25", "038.9"
    encoder = TableEncoder.with_features([Feature("x", "category", categories=tuple(map(hide, known)))])
    cells = {"0117": 0, "117": 1, "117.0": 1, "00117": -1, "389": 2, "025": 3, "38.90": 4, "250": -1}
    assert encoder.store(read(pd.DataFrame({"x": list(cells)})).x)[:, 0].tolist() == list(cells.values())


@pytest.mark.parametrize(
    ("labels", "positive", "marked"), [(CODES[:4], "117", [0, 1, 0, 0]), (["01", "02"], "1", [1, 0])]
)
def test_positive_names_one_of_two_such_codes(labels, positive, marked):
    rows = read(pd.DataFrame({"x": 1, "y": labels}), True, target="y")
    assert relabelled({"": rows}, parse_settings({"positive": positive}))[0][""].labels.tolist() == marked


def test_times_are_seconds():
    cases = {
        "21:30": 77400,
        "21:30:05": 77405,
        "9:30 PM": 77400,
        "9:30:05 p.m.": 77405,
        "12:15 am": 900,
        "12 PM": 43200,
    }
    cases |= {"24:00": 86400, "0:00:01.5": 1.5, "30:00:00": 108000, "1 day, 2:00:00": 93600, "-1 days +23:00:00": -3600}
    cases |= dict.fromkeys(["45:30", "1:80", "13:00 PM", "21", "2020-01-01 21:30", "noon"], np.nan)
    np.testing.assert_array_equal(parse_times(pa.array(list(cases))), list(cases.values()))


MINUTES = np.arange(120) * 11
CLOCKS = [dt.time(minute // 60, minute % 60) for minute in MINUTES]


@pytest.mark.parametrize(
    ("values", "suffix"),
    [
        *((CLOCKS, suffix) for suffix in (".csv", ".xlsx", ".parquet", ".frame")),
        ([own.strftime("%I:%M %p") for own in CLOCKS], ".csv"),
        (MINUTES / 1440, ".xlsx"),
        *((pd.Timestamp(day) + pd.to_timedelta(MINUTES, "min"), ".csv") for day in ("1960-01-01", "1899-12-30")),
        *((pd.to_timedelta(MINUTES, "min"), suffix) for suffix in (".csv", ".parquet", ".frame")),
    ],
)
def test_times_of_day_are_the_same_however_they_are_saved(tmp_path, values, suffix):
    table = read(saved(pd.DataFrame({"x": values}), tmp_path / f"t{suffix}")).x
    np.testing.assert_allclose(feature_values(Feature("x", "number", clock=True), table), MINUTES * 60)


def test_times_of_day_are_an_input_and_ratios_are_categories():
    titres = np.tile(["1:10", "1:20", "1:40", "1:80"], 30)
    frame = pd.DataFrame({"x": [own.strftime("%H:%M") for own in CLOCKS], "titre": titres, "y": NOISE > 0})
    model = feduq.fit("linear", [frame], **QUICK)
    assert features(model)["x"].mean == pytest.approx(MINUTES.mean() * 60)
    assert features(model)["titre"].kind == "category"
    assert features(feduq.fit("linear", [frame], start_from=model, **QUICK))["x"].clock
    with pytest.raises(feduq.FeduqError, match='"2130" is not a time'):
        model.predict(frame.assign(x=2130))
    with pytest.raises(feduq.FeduqError, match="is not a time"):
        model.predict(frame.assign(x="2020-01-01 21:30"))


def test_a_duration_that_pandas_wrote_as_text_is_still_its_seconds():
    table = read(pd.DataFrame({"x": ["0 days 00:01:00", "2 days 00:00:00"]})).x
    assert feature_values(Feature("x", "number"), table).tolist() == [60, 172800]


def test_a_year_with_a_trend_is_an_input_and_the_time_so_that_later_years_follow_it():
    x = pd.DataFrame({"year": np.arange(1900, 2020), "rain": NOISE})
    y = 0.05 * (x["year"] - 1900) + x["rain"]
    model = FederatedRegressor("linear", workers=2).fit(x[:115], y[:115])
    assert model.predictor_.config["time"] == "year"
    np.testing.assert_allclose(model.predict(x[115:]), y[115:], atol=0.2)


@pytest.mark.parametrize(("y", "followed"), [(NOISE, 0), (NOISE + 3 * np.cos(np.arange(120) * np.pi / 60), 120)])
def test_a_season_counts_as_a_change_along_a_counter_and_noise_does_not(y, followed):
    rows = read(pd.DataFrame({"day": np.arange(120), "y": y}), True, target="y")
    assert column_profiles(rows.x, {}, 1)["day"].followed == followed


def test_the_numbers_of_a_file_that_is_sorted_by_its_target_are_dropped_with_a_word():
    frame = pd.DataFrame({"no": np.arange(120), "x": NOISE, "y": np.arange(120) > 60})
    with pytest.warns(feduq.FeduqWarning, match='"no" is dropped as a row number, though the target changes'):
        assert list(features(feduq.fit("linear", [frame], **QUICK))) == ["x"]

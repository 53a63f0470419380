"""Headers of R and of surveys, the files of statistics programs, Parquet folders, and chunks of one file."""

import datetime as dt
from functools import partial

import numpy as np
import pandas as pd
import pyreadstat
import pytest

from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables import row_chunks
from feduq.data.tables.identifiers import holds_times

SURVEY = pd.DataFrame({"sleep": ["Agree", "Disagree"] * 15, "y": ["Yes", "No", "No"] * 10})
DOSES = SURVEY.assign(dose=np.arange(30) / 4)
IMPORT_IDS = ['{"ImportId":"QID1"}', '{"ImportId":"QID2"}']


def read(source, **settings):
    return sources.read(source, "t", parse_settings({"target": "y"} | settings), True)


def values(rows, name, quantity="number"):
    return rows.x.cells.column(name).values(quantity, rows.x.rows, "").tolist()


def words(rows, name):
    found, codes = rows.x.cells.column(name).words
    return [None if code < 0 else found[code] for code in codes[rows.x.rows]]


@pytest.mark.parametrize("separator", [",", " ", "\t"])
@pytest.mark.parametrize("names", [range(140, 170), range(90, 0, -3), [f"car {number}" for number in range(30)]])
def test_row_names_that_r_leaves_out_of_the_header_are_a_column(tmp_path, names, separator):
    DOSES.set_axis(names).to_csv(tmp_path / "t.txt", sep=separator, index_label=False)
    rows = read(tmp_path / "t.txt")
    assert (values(rows, "dose"), rows.labels.tolist()) == (DOSES["dose"].tolist(), DOSES["y"].tolist())


def test_a_header_that_lacks_a_name_is_not_taken_for_rs(tmp_path):
    (tmp_path / "t.csv").write_text("dose,y\n0.5,a,1\n0.7,b,1\n0.9,a,2\n")
    with pytest.raises(FeduqError, match="row 2 has 3 cells"):
        read(tmp_path / "t.csv")


@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet", None])
@pytest.mark.parametrize(
    ("frame", "above"),
    [
        (SURVEY, [["Sleep", "Return"], IMPORT_IDS]),
        (SURVEY, [["I sleep well", "Would you return?"]]),
        (DOSES, [["", "", "mg/kg"]]),
        (DOSES.assign(age=range(30), wave=2), [["", "", "mg", "years", "2"]]),
        (DOSES, [["Sleep", "Outcome", "Daily dose"], ["-", "-", "[mg]"]]),
    ],
)
def test_further_rows_of_a_header_are_left_out(tmp_path, frame, above, suffix):
    source = whole = pd.concat([pd.DataFrame(above, columns=frame.columns), frame.astype(str)])
    if suffix:
        writers = {".csv": whole.to_csv, ".xlsx": whole.to_excel, ".parquet": whole.to_parquet}
        writers[suffix](source := tmp_path / f"t{suffix}", index=False)
    with pytest.warns(FeduqWarning) as said:
        rows = read(source)
    assert sum("second header" in str(own.message) for own in said) == len(above)
    assert (words(rows, "sleep"), rows.labels.tolist()) == (frame["sleep"].tolist(), frame["y"].tolist())


@pytest.mark.parametrize("first", ["Agree,Yes,high", "Unsure,Maybe,<5", "Not so sure,Maybe,", "Not so sure,Not yet,3"])
def test_an_odd_first_row_is_a_row(tmp_path, first):
    (tmp_path / "t.csv").write_text(DOSES.to_csv(index=False).replace("\n", f"\n{first}\n", 1))
    assert len(read(tmp_path / "t.csv")) == 31


def test_a_second_header_is_refused_with_epsilon(tmp_path):
    (tmp_path / "t.csv").write_text(DOSES.to_csv(index=False).replace("\n", "\n,,mg\n", 1))
    with pytest.raises(FeduqError, match="row 2 looks like a second header"):
        read(tmp_path / "t.csv", epsilon=1)


@pytest.mark.parametrize(
    ("first", "last", "message"),
    [("95%", "97", "per cent sign"), ("97", "95%", "per cent sign"), ("850", "1.200", "two ways")],
)
def test_spellings_that_clash_in_one_chunk_clash_in_two(tmp_path, monkeypatch, first, last, message):
    (tmp_path / "t.csv").write_text("x,y\n" + f"{first},a\n" * 20 + f"{last},a\n" * 5)
    with pytest.raises(FeduqError):
        values(read(tmp_path / "t.csv"), "x")
    monkeypatch.setattr(row_chunks, "_CHUNK", 40)
    with pytest.raises(FeduqError, match=f"row 22, .*{message}"):
        [values(rows, "x") for rows in sources.read_in_parts(tmp_path / "t.csv", parse_settings({}), ["x"])]


TRIAL = pd.DataFrame(
    {
        "age": [40.0, 99.0, 0.0, np.nan],
        "arm": [1.0, 2.0, 3.0, 4.0],
        "seen": pd.to_datetime(["1970-01-02", "1970-01-11", None, "1971-01-01"]),
        "town": ["Bonn", "", "Ulm", "Ulm"],
        "y": [0.0, 1.0, 1.0, 0.0],
    }
)
LABELS = {"age": {99: "refused"}, "arm": {1: "placebo", 2: "drug", 3: "drug"}, "y": {0: "well", 1: "ill"}}


def write(path):
    if path.suffix == ".dta":
        TRIAL.to_stata(path, write_index=False, value_labels=LABELS, convert_dates={"seen": "td"})
    elif path.suffix == ".xpt":
        pyreadstat.write_xport(TRIAL, str(path), file_format_version=5)
    else:
        frame = TRIAL.assign(woke=dt.time(6, 30))
        pyreadstat.write_sav(frame, str(path), variable_value_labels=LABELS, missing_ranges={"age": [99]})
    return path


@pytest.mark.parametrize(("suffix", "second_age"), [(".dta", 99), (".sav", np.nan), (".xpt", 99)])
def test_a_statistics_programs_numbers_gaps_dates_and_words_are_read(tmp_path, suffix, second_age):
    rows = read(write(tmp_path / f"t{suffix}"))
    np.testing.assert_array_equal(values(rows, "age"), [40, second_age, 0, np.nan])
    np.testing.assert_array_equal(values(rows, "seen", "date"), [1, 10, np.nan, 365])
    assert words(rows, "town") == ["Bonn", None, "Ulm", "Ulm"]
    assert not rows.x.cells.column("age").declared_categorical
    assert suffix != ".sav" or values(rows, "woke", "time") == [23400] * 4


@pytest.mark.parametrize(
    ("suffix", "writer"),
    [
        (".dta", pyreadstat.write_dta),
        (".sav", pyreadstat.write_sav),
        (".xpt", pyreadstat.write_xport),
        (".xpt", partial(pyreadstat.write_xport, file_format_version=5)),
    ],
)
def test_a_statistics_programs_times_of_day_are_times_and_its_stamps_dates(tmp_path, suffix, writer):
    stamps = pd.to_datetime(["1960-01-01 06:00", None, "1970-01-02 12:00"])
    times = [dt.time(21, 30, 5), None, dt.time(0)]
    writer(pd.DataFrame({"woke": times, "seen": stamps, "y": ["Köln", "a", "a"]}), str(path := tmp_path / f"t{suffix}"))
    rows = read(path)
    assert [holds_times(rows.x.cells.column(name)) for name in ("woke", "seen")] == [True, False]
    np.testing.assert_array_equal(values(rows, "woke", "time"), [77405, np.nan, 0])
    np.testing.assert_array_equal(values(rows, "seen", "date"), [-3652.75, np.nan, 1.5])
    assert rows.labels[0] == "Köln"


def test_a_transport_file_keeps_long_durations_rare_formats_of_dates_and_western_letters(tmp_path):
    frame, path = pd.DataFrame({"stay": [108000.5], "month": [3684.0], "y": ["KQln"]}), tmp_path / "t.xpt"
    pyreadstat.write_xport(frame, str(path), variable_format={"stay": "TIME10.2", "month": "MONYY7."})
    path.write_bytes(path.read_bytes().replace(b"KQln", "Köln".encode("cp1252")))
    rows = read(path)
    assert (values(rows, "stay", "time"), values(rows, "month", "date"), rows.labels[0]) == ([108000.5], [31], "Köln")


@pytest.mark.parametrize("suffix", [".dta", ".sav"])
def test_value_labels_are_categories_and_classes_and_their_codes_still_numbers(tmp_path, suffix):
    rows = read(write(tmp_path / f"t{suffix}"))
    assert rows.labels.tolist() == ["well", "ill", "ill", "well"]
    assert (words(rows, "arm"), values(rows, "arm")) == (["placebo", "drug", "drug", 4], [1, 2, 3, 4])


@pytest.mark.parametrize("content", [b"", b"a,y\n1,2\n" * 300])
@pytest.mark.parametrize("suffix", [".dta", ".sav", ".xpt", ".sas7bdat"])
def test_a_file_that_is_not_the_programs_is_refused(tmp_path, suffix, content):
    (path := tmp_path / f"t{suffix}").write_bytes(content)
    with pytest.raises(FeduqError, match="is damaged, or no"):
        read(path)


def test_a_parquet_folder_is_one_table_with_its_partitions_as_columns(tmp_path):
    frame = DOSES.assign(site=["007", "St. Anne/East", None] * 10, year=[2020, 2021] * 15)
    frame.to_parquet(folder := tmp_path / "t.parquet", partition_cols=["site", "year"], index=False)
    (folder / "_SUCCESS").touch()
    rows = read(folder)
    found = sorted(zip(values(rows, "dose"), words(rows, "site"), values(rows, "year"), strict=True))
    assert found == list(zip(frame["dose"], [7, "St. Anne/East", None] * 10, frame["year"], strict=True))
    assert "007" in rows.x.cells.column("site").raw.to_pylist()
    assert sum(map(len, sources.read_in_parts(folder, parse_settings({}), ["dose"]))) == 30


def test_a_folders_parts_come_in_order_and_may_differ_in_type(tmp_path):
    for number, dose in ((1, None), (2, 3), (10, 0.5)):
        pd.DataFrame({"dose": [dose], "y": "a"}).to_parquet(tmp_path / f"part.{number}.parquet")
    np.testing.assert_array_equal(values(read(tmp_path), "dose"), [np.nan, 3, 0.5])
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(FeduqError, match="deleted rows"):
        read(tmp_path)

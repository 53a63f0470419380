"""Every kind of pandas column, and what spreadsheets and other programs leave in a file."""

import csv
import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from samples import patients

import feduq
from feduq import FeduqError
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables.table import read_table

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
FRAME = patients(120)
LEVELS = pd.Series(np.arange(120) % 4)
MONTHS = pd.Series(pd.date_range("2020-01-01", periods=4, freq="MS"))[LEVELS].reset_index(drop=True)


@pytest.fixture(scope="module")
def predictor():
    return feduq.fit("linear", FRAME, target="outcome", workers=2, rounds=3)


@pytest.mark.parametrize(
    ("column", "plain"),
    [
        (LEVELS.astype(pd.SparseDtype(float, 0)), LEVELS),
        ((LEVELS > 1).astype(pd.SparseDtype(bool, False)), LEVELS > 1),
        (LEVELS.astype(">i4"), LEVELS),
        (LEVELS.astype(np.longdouble), LEVELS),
        (LEVELS.astype("Int8").mask(LEVELS == 3), LEVELS.mask(LEVELS == 3)),
        (MONTHS.dt.to_period("M"), MONTHS),
        (pd.cut(LEVELS, [0, 1, 3]), LEVELS.map({1: "(0, 1]", 2: "(1, 3]", 3: "(1, 3]"})),
        (
            LEVELS.map({0: 1, 1: "a", 2: 2.5, 3: "b"}).astype("category"),
            LEVELS.map({0: "1", 1: "a", 2: "2.5", 3: "b"}).astype("category"),
        ),
        (LEVELS + 1j, (LEVELS + 1j).map(str)),
        (pd.Series([f"\udc80{level}" for level in LEVELS], dtype=object), LEVELS.map("\\udc80{}".format)),
    ],
)
def test_a_column_of_any_dtype_gives_the_result_of_its_plain_twin(column, plain):
    frames = [pd.DataFrame({"x": own, "y": LEVELS > 1}) for own in (column, plain)]
    np.testing.assert_array_equal(
        *(feduq.fit("linear", own, target="y", workers=2, rounds=1).sample(own) for own in frames)
    )


@pytest.mark.parametrize("error", ["#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!"])
def test_a_formulas_error_is_a_gap(predictor, error):
    spelt = FRAME.assign(income=FRAME["income"].astype(object).fillna(error))
    np.testing.assert_allclose(predictor.sample(spelt), predictor.sample(FRAME), atol=1e-7)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    "spell",
    [lambda days: (days - pd.Timestamp("1899-12-30")).dt.days, lambda days: days.dt.strftime("%Y%m%d").astype(int)],
)
def test_numbers_in_a_column_of_dates_are_dates(predictor, spell, mixed):
    numbers = spell(FRAME["seen"])
    seen = numbers.astype(str).where(FRAME.index % 2 == 0, FRAME["seen"].astype(str)) if mixed else numbers
    np.testing.assert_array_equal(predictor.sample(FRAME.assign(seen=seen)), predictor.sample(FRAME))


@pytest.mark.parametrize("number", [2021, 20211320, 210120])
def test_other_numbers_are_no_dates(predictor, number):
    with pytest.raises(FeduqError, match=f'"{number}" is not a date'):
        predictor.predict(FRAME.assign(seen=number))


def test_a_long_cell_is_read(predictor, tmp_path):
    FRAME.assign(letter=["word " * 40_000, *[""] * 119]).to_csv(tmp_path / "long.csv", index=False)
    np.testing.assert_allclose(predictor.sample(tmp_path / "long.csv"), predictor.sample(FRAME), atol=1e-7)


def test_labels_with_a_final_dot_are_the_same_classes(predictor):
    dotted = FRAME.assign(outcome=FRAME["outcome"] + ".")
    assert feduq.evaluate(predictor, dotted)["nll"] == feduq.evaluate(predictor, FRAME)["nll"]
    with pytest.warns(feduq.FeduqWarning, match="differ only in case or a final dot"):
        assert feduq.fit("linear", [FRAME, dotted[:50]], target="outcome", rounds=1).classes == predictor.classes


def test_an_arff_file_is_named(tmp_path):
    (tmp_path / "rows.txt").write_text(
        "% note\n@RELATION r\n\n@ATTRIBUTE x NUMERIC\n@ATTRIBUTE y {a,b}\n@DATA\n1,a\n2,b\n"
    )
    with pytest.raises(FeduqError, match=r"is an ARFF file.*Save it as CSV"):
        feduq.fit("linear", tmp_path / "rows.txt", target="y")


@pytest.mark.parametrize(
    ("usual", "odd"), [(b'<fills count="2">', b"<fills><fill/>"), (b'<family val="2"', b'<family val="99"')]
)
def test_a_workbook_with_styles_that_cannot_be_read_gets_a_remedy(tmp_path, usual, odd):
    FRAME.to_excel(content := io.BytesIO(), index=False)
    with zipfile.ZipFile(content) as old, zipfile.ZipFile(tmp_path / "odd.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(usual, odd))
    with pytest.raises(FeduqError, match=r"has styles .* save it again"):
        feduq.fit("linear", tmp_path / "odd.xlsx", target="outcome")


def test_line_breaks_in_a_columns_name_and_in_its_kept_cells_stay_within_their_row(predictor, cli):
    cells = ["seen\r=1+1", "\n=1+1", "a\r\nb"] * 40
    FRAME.assign(**{"own\nnote": cells}).to_csv("new.csv", index=False, quoting=csv.QUOTE_ALL)
    predictor.save("model")
    assert cli("predict model new.csv --out answers.csv --keep", "own\nnote")[0] == 0
    with open("answers.csv", newline="", encoding="utf-8") as file:
        assert [row["own note"] for row in csv.DictReader(file)] == [cells[0], "'" + cells[1], cells[2]] * 40
    assert (
        "own note (ignored)" in cli("fit --train new.csv --target outcome --rounds 1 --out m --ignore", "own\nnote")[2]
    )


def test_answers_are_utf_8_whatever_the_consoles_encoding(tmp_path):
    frame = FRAME.assign(outcome=np.where(FRAME["outcome"] == "ill", "病", "良"))
    feduq.fit("linear", frame, target="outcome", rounds=1).save(tmp_path / "model")
    frame.to_csv(tmp_path / "new.csv", index=False)
    command, narrow = [sys.executable, "-m", "feduq", "predict", "model", "new.csv"], {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | narrow, capture_output=True, check=True)
    assert set(pd.read_csv(io.BytesIO(done.stdout))["prediction"]) <= {"病", "良"}


@pytest.mark.parametrize("texts", [["play some music", "read text", "what time is it"], ["read text", "stop", "go on"]])
def test_a_lone_column_of_sentences_is_not_split_at_its_spaces(tmp_path, texts):
    (tmp_path / "queries.csv").write_text("\n".join(["text", *texts]))
    table = read_table(tmp_path / "queries.csv", ["text"], parse_settings({}))
    assert table.column("text").raw.to_pylist() == texts


def test_a_text_may_have_as_many_commas_and_lines_as_a_row_has(tmp_path):
    (tmp_path / "mail.csv").write_text('id,message,topic\n1,"Hi Bob,\nthanks, Ann",a\n2,Bye,b\n')
    settings = parse_settings({"target": "topic", "text": "Message"})
    rows = sources.read(tmp_path / "mail.csv", "", settings, labelled=True)
    assert rows.x.cells.column("message").raw.to_pylist() == ["Hi Bob,\nthanks, Ann", "Bye"]


def test_several_columns_of_a_file_as_the_target_are_refused_as_several_labels(tmp_path):
    (tmp_path / "tags.csv").write_text("size,red,round\n1,0,1\n2,1,1\n")
    with pytest.raises(FeduqError, match="does not support several labels"):
        sources.read(tmp_path / "tags.csv", "", parse_settings({"target": "red,round"}), labelled=True)

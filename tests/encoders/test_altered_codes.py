"""Files that spell a column's categories otherwise than training did."""

import warnings

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.config.settings import parse_settings
from feduq.data import sources
from feduq.data.tables import row_chunks
from feduq.data.tables.column_names import digest
from feduq.encoders.table import Feature, TableEncoder
from feduq.inference.predictor import unwrap
from feduq.schema.schema import Schema
from feduq.tasks.classification import Classification

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"target": "y", "method": "global", "rounds": 1, "engine": "loop"}
CODES = ["0117", "117", "0450", "2300"]
TWINS = Feature("x", "category", categories=("0117", "117", "450", "2300"), with_zeros=("0450",))
SEX = Feature("x", "category", categories=("female", "male"), rare=True)


def check(feature, source, strict=True):
    schema = Schema(TableEncoder.with_features([feature]), Classification(classes=(0, 1)))
    source = pd.DataFrame({"x": source}) if isinstance(source, list) else source
    for rows in sources.read_in_parts(source, parse_settings({}), ["x"]):
        schema.check(rows, strict)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ([117], "it holds numbers"),
        ([117.0, np.nan], "it holds numbers"),
        (["117", "2300", "450"], 'row 2 has "450" for "0450"'),
        ([*CODES, "117", "117", "450"], 'row 6 has "450" for "0450"'),
    ],
)
def test_a_code_that_may_have_lost_its_zero_is_refused_with_the_cause(cells, cause):
    with pytest.raises(FeduqError, match=f'may have been "0117".*lost its leading zeros: {cause}'):
        check(TWINS, cells)
    with pytest.warns(FeduqWarning, match=cause):
        check(TWINS, cells, strict=False)


@pytest.mark.parametrize("cells", [CODES * 30, ["117"], [450, 2300], ["0117", "450"], [*CODES * 5, "450"]])
def test_codes_that_leave_no_doubt_pass_in_silence(cells):
    with warnings.catch_warnings(action="error"):
        check(TWINS, cells)


def test_many_codes_of_which_none_has_a_zero_give_a_warning():
    with pytest.warns(FeduqWarning, match="may have been lost"):
        check(TWINS, ["117"] * 20)


@pytest.mark.parametrize("order", [1, -1])
def test_the_loss_may_show_in_another_chunk(tmp_path, monkeypatch, order):
    (tmp_path / "t.csv").write_text("\n".join(["x,y", *["117,a", *["2300,a"] * 40, "450,a"][::order]]))
    monkeypatch.setattr(row_chunks, "_CHUNK", 20)
    with pytest.raises(FeduqError, match="lost its leading zeros"):
        check(TWINS, tmp_path / "t.csv")


@pytest.mark.parametrize("others", [0, 20])
def test_a_model_knows_how_training_wrote_its_codes_by_name_or_by_hash(tmp_path, others):
    codes = [*CODES, *map(str, range(10, 10 + others))] * 20
    frame = pd.DataFrame({"x": codes, "y": np.equal(codes, "0117")})
    feduq.fit("linear", [frame], categorical="x", **QUICK).save(tmp_path / "m")
    model, lost = feduq.load(tmp_path / "m"), frame.assign(x=frame["x"].str.lstrip("0"))
    assert unwrap(model).schema.features[0].with_zeros == (digest("0450") if others else "0450",)
    assert ("0450" in (tmp_path / "m" / "README.md").read_text().partition("| x |")[2].split("\n")[0]) == (not others)
    assert len(model.predict(frame)) == len(frame)
    for use in (model.predict, lambda rows: feduq.evaluate(model, rows)):
        with pytest.raises(FeduqError, match='"450" for "0450"'):
            use(lost)
    if not others:
        model.export(tmp_path / "m.onnx")


def test_a_spelling_with_too_few_rows_stays_at_its_worker():
    codes = ["0450"] * 4 + ["450", "7"] * 20
    model = feduq.fit("linear", [pd.DataFrame({"x": codes, "y": [0, 1] * 22})], categorical="x", **QUICK)
    assert "0450" not in (*(own := unwrap(model).schema.features[0]).with_zeros, *own.categories)


@pytest.mark.parametrize("cells", [[1, 2, 2], ["1", "2", ""]])
def test_codes_in_place_of_value_labels_are_refused_with_the_cause(cells):
    with pytest.raises(FeduqError, match=r"only numbers \(1, 2\).*words \(female, male\).*value labels"):
        check(SEX, cells)


def test_one_code_or_codes_in_place_of_hashed_labels_give_a_warning():
    hashed = Feature("x", "category", categories=(digest("female"), digest("male")), rare=True)
    for feature, cells in ((SEX, [2]), (hashed, [1, 2] * 10)):
        with pytest.warns(FeduqWarning, match="value labels"):
            check(feature, cells)
    with warnings.catch_warnings(action="error"):
        check(SEX, ["Male", "1", "2"])


def test_value_labels_in_place_of_codes_are_refused_with_the_cause(tmp_path):
    frame, labels = pd.DataFrame({"x": [1, 2]}), {"x": {1: "Male", 2: "Female"}}
    pyreadstat.write_sav(frame, str(path := tmp_path / "t.sav"), variable_value_labels=labels)
    check(SEX, path)
    with pytest.raises(FeduqError, match='"Male" is a value label, but training had the code behind it, 1'):
        check(Feature("x", "category", categories=("1", "2")), path)

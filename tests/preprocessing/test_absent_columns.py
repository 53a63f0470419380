"""A column that a site lacks gives what an empty column there would, from training to every use of the model."""

import numpy as np
import pytest
from samples import coordinator, patients

import feduq
from feduq.checkpoints.migrations import rules_for
from feduq.cli.main import run

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

A, B, C = (patients(rows, seed) for seed, rows in enumerate((120, 90, 100)))
ABSENT = ["weight", "smoker"]
LACKING, EMPTY = A.drop(columns=ABSENT), A.assign(**dict.fromkeys(ABSENT))
QUICK = {"target": "outcome", "rounds": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.warns(feduq.FeduqWarning, match='"weight" is absent or has another name at a, and counts as missing'):
        feduq.fit("linear", {"a": LACKING, "b": B, "c": C}, **QUICK).save(path := tmp_path_factory.mktemp("m") / "m")
    return feduq.load(path)


def test_the_model_is_that_of_a_site_with_empty_columns(model):
    expected = feduq.fit("linear", {"a": EMPTY, "b": B, "c": C}, **QUICK)
    np.testing.assert_array_equal(model.predict(B).probabilities, expected.predict(B).probabilities)


@pytest.mark.parametrize("use", [feduq.Predictor.predict, feduq.Predictor.explain, feduq.monitor, feduq.calibrate])
def test_a_forgotten_or_misspelt_column_is_refused(model, use):
    with pytest.raises(feduq.FeduqError, match=r'no column "weight".*weigth.*add it as an empty column'):
        use(model, B.rename(columns={"weight": "weigth"}))


def test_a_column_that_is_said_to_be_absent_is_answered_as_its_gaps(model, tmp_path, capsys):
    model.save(folder := tmp_path / "m")
    answers = []
    for frame, flags in (LACKING, ["--missing", "weight:,smoker:"]), (EMPTY, []):
        frame.to_csv(path := tmp_path / "a.csv", index=False)
        assert run(["predict", str(folder), str(path), "--explain", *flags]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != ""


def test_a_column_that_every_site_had_is_still_needed(model):
    with pytest.raises(feduq.FeduqError, match='no column "age"'):
        model.predict(B.drop(columns="age"))


def test_training_goes_on_at_the_same_sites(model):
    further = feduq.fit("linear", {"a": LACKING, "b": B, "c": C}, start_from=model, **QUICK)
    assert further.predict(B.assign(weight=90)).probabilities.tolist() != further.predict(B).probabilities.tolist()


def test_describe_counts_the_gaps():
    lacking, empty = (feduq.describe({"a": own, "b": B, "c": C}).to_frame() for own in (LACKING, EMPTY))
    assert sorted(lacking.to_csv().splitlines()) == sorted(empty.to_csv().splitlines())


def test_a_column_that_most_sites_lack_is_dropped():
    with pytest.warns(feduq.FeduqWarning, match='"extra" is dropped, since it is absent or has another name at a, b'):
        schema = coordinator("linear", {"a": A, "b": B, "c": C.assign(extra=C.age)}, target="outcome").setup.schema
    assert "extra" not in schema.encoder.columns


def test_a_date_that_a_site_lacks_can_be_neither_the_time_nor_an_input():
    with pytest.warns(feduq.FeduqWarning, match='"seen" is dropped, since it is absent'):
        coordinator("linear", {"a": A.drop(columns="seen"), "b": B, "c": C}, target="outcome")


def test_a_job_that_began_in_format_3_goes_on_without_the_column(tmp_path, monkeypatch):
    (tmp_path / "checkpoint.json").write_text('{"format": 3}')
    monkeypatch.setattr("feduq.planning.arguments.rules_for", lambda folder: rules_for(tmp_path))
    schema = coordinator("linear", {"a": LACKING, "b": B, "c": C}, target="outcome").setup.schema
    assert schema.encoder.columns == ["age", "income", "seen"]

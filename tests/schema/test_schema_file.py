import numpy as np
import pytest
from samples import SCHEMA, blobs, patients

import feduq
from feduq import FeduqError

pytestmark = pytest.mark.usefixtures("rough_accounting")
PRIVATE = {"target": "outcome", "epsilon": 8, "rounds": 2, "workers": 2}


@pytest.fixture
def declare(tmp_path):
    def write(text):
        (tmp_path / "schema.toml").write_text(text, encoding="utf-8")
        return tmp_path / "schema.toml"

    return write


def test_a_private_models_schema_does_not_depend_on_the_rows(declare):
    odd = patients(60, 1).assign(weight=1e4, smoker="never")
    first, second = (feduq.fit("linear", rows, schema=declare(SCHEMA), **PRIVATE) for rows in (patients(90), odd))
    assert first._model.schema == second._model.schema
    scales = {feature.name: (feature.kind, feature.mean, feature.std) for feature in first._model.schema.features}
    assert scales["weight"] == ("number", 80, 20)
    assert scales["seen"] == ("date", 18628 + 500, 250)
    assert "income" not in scales


@pytest.mark.parametrize("epsilon", [None, 8])
def test_a_declared_table_is_learnt(declare, epsilon):
    predictor = feduq.fit("auto", patients(3000), target="outcome", workers=2, schema=declare(SCHEMA), epsilon=epsilon)
    assert feduq.evaluate(predictor, patients(300, 5))["accuracy"] > 0.9


def test_a_saved_model_declares_its_schema(tmp_path):
    public = feduq.fit("linear", patients(90, 3), target="outcome", rounds=1)
    public.save(tmp_path / "model")
    assert feduq.fit("linear", patients(90), schema=tmp_path / "model", **PRIVATE)._model.schema == public._model.schema


def test_regression_on_an_array_takes_its_range_and_scaling_from_the_declaration(declare):
    x = 100 + 10 * blobs(3000)[0]
    schema = declare("range = [50, 170]\nmean = 110\nstd = [15, 15, 15, 10]")
    predictor = feduq.fit("linear", (x, x[:, 0]), workers=2, epsilon=8, schema=schema)
    assert np.abs(predictor.predict(x).mean - x[:, 0]).mean() < 0.5


def test_an_array_needs_only_its_scaling_declared(declare):
    predictor = feduq.fit("linear", blobs(30), workers=2, rounds=1, epsilon=8, schema=declare("mean = 1\nstd = 2"))
    assert (predictor.classes, predictor._model.schema.encoder.mean, predictor._model.schema.encoder.std) == (
        [0, 1, 2],
        (1,),
        (2,),
    )
    with pytest.raises(FeduqError, match="brings its own schema"):
        feduq.fit("linear", blobs(30), start_from=predictor, schema="another.toml")


def test_a_private_runs_config_repeats_it_and_the_model_predicts(cli, declare, tmp_path):
    patients(200).to_csv("rows.csv", index=False)
    command = "fit --train rows.csv --target outcome --epsilon 3 --rounds 2 --workers 2 --out model"
    status, _, said = cli(command)
    assert (status, "--schema" in said) == (2, True)
    assert "for one row" in cli(command, "--schema", str(declare(SCHEMA)))[2]
    assert cli("fit --config model/config.toml --out again")[0] == 0
    assert cli("fit --config model/config.toml --epsilon 0.5 --out stricter")[0] == 0
    assert feduq.load("stricter").config["lr"] < feduq.load("again").config["lr"] / 3
    assert len(cli("predict again rows.csv")[1].splitlines()) == 201


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("classes", "clases", 'Did you mean "classes"'),
        ('"ill", ', '"well", ', "labels that the schema does not declare: ill"),
        ('"ill", ', "", "at least two labels"),
        ("[40, 120]", "[120, 40]", "range of weight"),
        ("[40, 120]", "[40, inf]", "range of weight"),
        ("[40, 120]", "80", "weight must be a list"),
        ("weight", "wieght", 'no column "wieght"'),
        ("weight", "outcome", "is the target"),
        ("weight", "AGE", "stands once"),
        ("[columns]", "[columns", "not valid TOML"),
        ("[columns]", "format = 2\n[columns]", "Upgrade feduq"),
        ("[columns]", "range = [0, 1]\n[columns]", "either classes"),
    ],
)
def test_a_mistake_in_the_declaration_is_named(declare, old, new, message):
    with pytest.raises(FeduqError, match=message):
        feduq.fit("linear", patients(40), schema=declare(SCHEMA.replace(old, new)), **PRIVATE)

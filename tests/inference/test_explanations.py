"""Each column's part in an answer."""

import numpy as np
import pandas as pd
import pytest
from samples import blobs, follow_up
from scipy.special import logit

import feduq
from feduq import FeduqError
from feduq.inference.predictor import unwrap

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
QUICK = {"rounds": 5, "local_steps": 4, "workers": 2, "method": "global"}
RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal(3, 2, (400, 7))).add_prefix("x").assign(ward=RNG.choice(["a", "b", "b", "c"], 400))
Y = 2 * X["x0"] - X["x1"] * X["x2"] / 3 + 3 * (X["ward"] == "c")
TYPICAL = X.drop(columns="ward").mean().to_frame().T.assign(ward="b")


def test_on_a_linear_model_a_part_is_the_slope_times_the_offset():
    model = feduq.fit("linear", (X, Y), numbers="standard", **QUICK)
    weights, parts = model.state_dicts()[0]["1.weight"][0].numpy() * Y.std(ddof=0), model.explain(X[5:50])
    numbers = X.drop(columns="ward")
    expected = ((numbers - numbers.mean()) / numbers.std(ddof=0) * weights[:7])[5:50]
    levels = pd.Series(weights[7:], unwrap(model).schema.features[0].categories)
    expected["ward"] = X["ward"].map(levels - levels["b"])
    pd.testing.assert_frame_equal(parts, expected.astype(float), atol=1e-4)


@pytest.mark.parametrize("kind", ["number", "two classes", "three classes"])
def test_the_parts_add_up_to_the_answer_minus_the_typical_rows(kind):
    y = {"number": Y, "two classes": Y > 3, "three classes": np.digitize(Y, [1, 6])}[kind]
    model = feduq.fit("mlp", (X, y), **QUICK | {"method": "cross-ensemble", "members": 2, "hidden": [16]})
    rows = X[:30].assign(x3=X["x3"][:30].where(X["x0"] > 2))
    own, typical, parts = model.predict(rows), model.predict(TYPICAL), model.explain(rows)
    if kind == "number":
        expected = own.mean - typical.mean
    else:
        classes = own.labels if kind == "three classes" else 1
        expected = logit(own.probabilities[np.arange(30), classes]) - logit(typical.probabilities[0, classes])
    np.testing.assert_allclose(parts.sum(axis=1), expected, atol=1e-3)
    np.testing.assert_allclose(model.explain(rows[7:8]), parts[7:8], atol=1e-4)
    assert model.explain(rows[:0]).shape == (0, 8)


def test_predict_writes_the_largest_parts_with_their_values(cli, tmp_path):
    frame = follow_up(400, 0)[0]
    (model := feduq.fit("linear", frame, target="days", event="died", horizon=300, **QUICK)).save(tmp_path / "model")
    (rows := pd.DataFrame({"age": [2.5, 2.5], "ward": ["east", "west"]})).to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict model new.csv --explain --out answers.csv")[0] == 0
    parts, texts = model.explain(rows), pd.read_csv(tmp_path / "answers.csv")["explanation"]
    other = int(parts["ward"].abs().argmax())
    age, ward = parts.iloc[other]
    assert (
        texts[other] == f"log-odds of an event by 300: age (2.5) {age:+.3g}; ward ({rows['ward'][other]}) {ward:+.3g}"
    )
    assert "ward" not in texts[1 - other]


def test_only_a_table_is_explained():
    x, y = blobs(60)
    with pytest.raises(FeduqError, match="Only the answers for plain rows of a table"):
        feduq.fit("linear", (x, y), **QUICK).explain(x)

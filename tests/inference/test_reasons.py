import io

import numpy as np
import pandas as pd
import pytest
from samples import images, patients

import feduq

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TRAIN, OUTSIDE = patients(900), ", which lies outside what is possible"


@pytest.fixture(scope="module")
def predictor():
    return feduq.fit("mlp", TRAIN, target="outcome", workers=2, rounds=5, holdout_by="row")


def reason(predictor, **cells):
    usual = {"age": 55, "weight": 70.0, "income": 5000.0, "smoker": "never", "seen": pd.Timestamp("2022-03-01")}
    return predictor.predict(pd.DataFrame([usual | cells])).reasons[0]


def test_a_wild_number_is_named_with_its_value_and_the_usual_range(predictor):
    low, high = np.quantile(TRAIN["age"], [0.025, 0.975], method="inverted_cdf")
    assert reason(predictor) == ""
    assert reason(predictor, age=500) == f"age is 500{OUTSIDE} (usually {low} to {high})"
    assert reason(predictor, seen=pd.Timestamp("1922-03-01")).startswith(f"seen is 1922-03-01{OUTSIDE} (usually 2021-")
    both = reason(predictor, weight=700.5, age=900)
    assert [phrase.partition(OUTSIDE)[0] for phrase in both.split("; ")] == ["weight is 700.5", "age is 900"]


def test_what_training_never_saw_is_named(predictor):
    assert reason(predictor, smoker="Pipe").startswith("smoker is Pipe, which training never saw (usually ")
    assert reason(predictor, age=None).startswith("age is empty, which training never saw (usually ")


def test_the_usual_range_of_a_column_that_is_never_negative_begins_at_0():
    x = np.random.default_rng(0).exponential(size=500)
    predictor = feduq.fit("linear", pd.DataFrame({"wait": x, "y": x > 1}), target="y", rounds=1)
    assert "(usually 0 to " in predictor.predict(pd.DataFrame({"wait": [99]})).reasons[0]


def test_the_usual_values_are_the_commonest_and_a_clock_time_is_spelt_as_one(tmp_path):
    at = np.arange(600)
    frame = pd.DataFrame({"days": np.where(at % 5, -1, at * 0.7), "season": np.resize([*"aaaabbbccd"], 600)})
    frame = frame.assign(start=[f"09:{own % 59:02}" for own in at], y=at % 7 < 3)
    predictor = feduq.fit("linear", frame, target="y", rounds=1, method="global", holdout_by="row")
    assert "(usually -1 to " in predictor.predict(frame[:1].assign(days=1e7)).reasons[0]
    assert "(usually a, b, c, d)" in predictor.predict(frame[:1].assign(season="e")).reasons[0]
    with pytest.warns(feduq.FeduqWarning, match="its mean in training, 09:2"):
        predictor.predict(frame.assign(start="21:00"))
    predictor.save(tmp_path / "model")
    assert "| start | time | 09:0" in (tmp_path / "model" / "README.md").read_text()


def test_just_the_unfamiliar_rows_have_a_reason_in_any_batch(predictor, monkeypatch):
    rows = patients(300, 5)
    p = predictor.predict(rows)
    assert (
        0
        < np.sum(p.reasons != "")
        == np.sum((p.reasons != "") & (p.status == "unfamiliar"))
        == np.sum(p.status == "unfamiliar")
    )
    monkeypatch.setattr(type(predictor._model.sampler), "rows_at_once", 7)
    assert predictor.predict(rows).reasons.tolist() == p.reasons.tolist()
    assert predictor.predict(rows[:0]).reasons.shape == (0,)


def test_an_image_has_a_reason_without_columns():
    x, y = images(200)
    assert feduq.fit("mlp", (x, y), rounds=3, members=2).predict(x[:1] * 0 + 255).reasons.tolist() == [
        "far from all training rows"
    ]


def test_a_reason_stays_text_in_the_csv(cli):
    frame = TRAIN.rename(columns={"age": "=age"})
    frame.to_csv("train.csv", index=False)
    frame[:1].assign(**{"=age": 500}).to_csv("new.csv", index=False)
    assert cli("fit --train train.csv --target outcome --rounds 2 --method global --out model")[0] == 0
    assert pd.read_csv(io.StringIO(cli("predict model new.csv")[1]))["reason"][0].startswith("'=age is 500, which")


def test_a_kept_column_named_reason_keeps_its_name_and_place(predictor, cli):
    predictor.save("model")
    TRAIN[:2].assign(reason="referred").to_csv("new.csv", index=False)
    answers = pd.read_csv(io.StringIO(cli("predict model new.csv --keep reason")[1]))
    assert (list(answers)[-2:], answers["reason"][0]) == (["reason", "status_reason"], "referred")

"""`monitor` names what has moved in new rows, and is silent about rows like those of training."""

import base64
import json
import re
import warnings
from datetime import date
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from formats.make_samples import MODELS, SINCE_FORMAT_3, images, table
from formats.monitor_sample import monitored
from samples import SCHEMA, blobs, leaves, patients

import feduq
from feduq.data import sources
from feduq.monitoring.findings import drift_findings

FORMATS = Path(__file__).parents[1] / "formats"
TRAIN, NEW = patients(2000), patients(600, seed=1)
QUICK = {"workers": 2, "rounds": 3}
pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


@cache
def predictor(target="outcome"):
    return feduq.fit("linear", TRAIN, target=target, calibration_share=0.25, lr=0.1, **QUICK)


def moved(result):
    return [column["name"] for column in result["columns"] if column["drift"]]


def assert_same(got, expected):
    """Texts are equal, and numbers nearly so."""
    near = {key: pytest.approx(own, 1e-3, 1e-6) for key, own in leaves(expected).items() if isinstance(own, float)}
    assert leaves(got) == leaves(expected) | near


def by_name(result):
    return {column["name"]: column for column in result["columns"]}


@pytest.mark.parametrize("target", ["outcome", "weight"])
def test_fresh_rows_are_no_drift_and_a_later_date_is_none_either(target):
    result = feduq.monitor(predictor(target), NEW.assign(seen=NEW["seen"] + pd.Timedelta(days=100)))
    assert (result["drift"], result["rows"], result["groups"]) == (False, 600, [])
    assert result["predictions"]["size"] < 0.2
    assert result["left_out"] == ["The dates in seen: only their gaps are compared, and not the dates themselves."]


@pytest.mark.parametrize("declared", [False, True])
def test_the_reference_is_that_of_the_training_rows_even_under_a_declared_scale(declared, tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA + "income = [0, 20000]", encoding="utf-8")
    schema = tmp_path / "schema.toml" if declared else None
    own = feduq.fit("linear", TRAIN, target="outcome", calibration_share=0, schema=schema, **QUICK)
    columns = by_name(feduq.monitor(own, NEW))
    for side, frame in (("reference", TRAIN), ("new", NEW)):
        for name in ("age", "weight", "income"):
            expected = {"gaps": frame[name].isna().mean(), "mean": frame[name].mean(), "std": frame[name].std(ddof=0)}
            assert columns[name][side] == pytest.approx(expected, rel=1e-4)
        assert columns["smoker"][side]["shares"] == pytest.approx(frame["smoker"].value_counts(True).to_dict())


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"weight": NEW["weight"] * 2.2}, r"mean 7\d\.\d → 16\d\.\d \(another unit\?\)"),
        ({"age": 55}, r"standard deviation 2\d\.\d → 0\.0"),
        ({"income": np.nan}, r"empty \(14\.\d% → 100\.0%"),
        ({"smoker": NEW["smoker"].replace("never", "Daily")}, r"(?i)daily \(3\d\.\d% → 6\d\.\d%"),
        ({"smoker": NEW["smoker"].replace("never", "no")}, r"never seen in training\) \(0\.0% → 3\d\.\d%.*: no$"),
    ],
)
def test_the_changed_column_alone_is_named_with_how_it_moved(change, text):
    result = feduq.monitor(predictor(), NEW.assign(**change))
    assert (result["drift"], moved(result)) == (True, [*change])
    assert re.search(text, result["columns"][0]["change"])


def test_the_flagged_rows_and_the_predictions_are_those_of_predict():
    rows = NEW.assign(weight=NEW["weight"] + 25, age=NEW["age"] + 8)
    result, p = feduq.monitor(predictor(), rows), predictor().predict(rows)
    assert moved(result) == ["weight", "age"]
    assert result["flagged"]["drift"]
    assert result["flagged"]["share"] == pytest.approx(np.mean(p.status == "unfamiliar"))
    assert result["predictions"]["drift"]
    assert result["predictions"]["new"]["shares"]["ill"] == pytest.approx(np.mean(p.labels == "ill"))
    risks, held_out = predictor().predict(TRAIN).probabilities[:, 1], result["predictions"]["reference"]
    assert [held_out["mean"], held_out["std"]] == pytest.approx([risks.mean(), risks.std()], abs=0.04)


def test_predictions_that_hardly_vary_are_no_drift_and_are_named_as_unchecked():
    def almost_constant():
        layer = torch.nn.Linear(4, 2)
        torch.nn.init.constant_(layer.weight, 1e-4)
        torch.nn.init.constant_(layer.bias, 0.0125)  # at the edge between two of the bins that sum the predictions
        return layer

    x, y = blobs(3000)
    result = feduq.monitor(feduq.fit(almost_constant, (x, y), task="regression", workers=2, rounds=1, lr=1e-9), x)
    assert (result["drift"], result["predictions"]) == (False, None)
    assert "The mix of predictions: they hardly varied on the held-out rows." in result["left_out"]


def test_many_rows_with_a_slight_shift_are_significant_but_no_drift():
    rows = patients(20_000, seed=2)
    result = feduq.monitor(predictor(), rows.assign(age=rows["age"] + 3))
    assert by_name(result)["age"]["p_value"] < 1e-3
    assert not result["drift"]


def test_one_bad_month_is_found_though_the_whole_has_not_drifted():
    rows = patients(2400, seed=3).assign(came=pd.date_range("2024-01-01", "2024-12-31", 2400).strftime("%d.%m.%Y"))
    rows.loc[rows["came"].str.contains(".03.", regex=False), "weight"] += 10
    rows.loc[2399, "came"] = None
    result = feduq.monitor(predictor(), rows, by="came")
    assert (result["drift"], result["period"], moved(result)) == (True, "month", [])
    assert [group["name"] for group in result["groups"]] == [f"2024-{month:02}" for month in range(1, 13)] + [None]
    assert {own["name"]: moved(own) for own in result["groups"] if own["drift"]} == {"2024-03": ["weight"]}


def test_a_group_is_not_judged_by_the_column_that_makes_it():
    groups = feduq.monitor(predictor(), NEW, by="Smoker")["groups"]
    assert {group["name"]: group["rows"] for group in groups} == NEW["smoker"].value_counts().to_dict()
    assert by_name(groups[0]).keys() == {"age", "weight", "income", "seen"}


def test_a_file_in_parts_gives_what_the_whole_gives_as_days_turn_into_months(monkeypatch):
    rows = NEW.sort_values("seen")[:120]
    whole, read = feduq.monitor(predictor(), rows, by="seen"), sources.read_in_parts
    monkeypatch.setattr(
        sources, "read_in_parts", lambda x, *more: (next(read(x[at : at + 20], *more)) for at in range(0, 120, 20))
    )
    assert whole["period"] == "month"
    assert_same(feduq.monitor(predictor(), rows, by="seen"), whole)


def test_an_arrays_columns_have_numbers_and_its_groups_are_given_by_row():
    own, (x, _) = feduq.fit("linear", blobs(900), **QUICK), blobs(400, seed=1)
    x[200:, 3] += 1
    groups = feduq.monitor(own, x, by=[9] * 200 + [10] * 200)["groups"]
    assert [(group["name"], moved(group)) for group in groups] == [("9", []), ("10", ["x[3]"])]
    with pytest.raises(feduq.FeduqError, match="is no table"):
        feduq.monitor(own, x, by="site")


@pytest.mark.parametrize(
    ("rows", "by", "message"),
    [
        (NEW[:0], None, "no rows"),
        (NEW, "sean", 'Did you mean "seen"'),
        (NEW, "income", "more than 500 values"),
        (NEW, "age:80:65", "must rise"),
        (NEW.assign(came=["unknown"] + ["2024-01-05"] * 599), "came", '--missing "came:unknown"'),
        (NEW, [1] * 599, "one for each row"),
        (NEW, [1] * 601, "601 values for 600 rows"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(rows, by, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.monitor(predictor(), rows, by)


@pytest.mark.parametrize("target", ["outcome", "weight"])
def test_a_calibrated_model_is_held_to_its_predictions_on_the_sites_rows(target):
    site = NEW.assign(outcome=NEW["outcome"].mask(NEW.index % 2 == 0, "ill"), weight=NEW["weight"] + 1)
    own = feduq.calibrate(predictor(target), site, calibration_share=1)
    check, p = feduq.monitor(own, site)["predictions"], own.predict(site)
    numbers = p.mean if p.labels is None else p.probabilities[:, 1]
    assert (check["drift"], check["reference"].get("shares")) == (False, check["new"].get("shares"))
    assert check["reference"]["mean"] == pytest.approx(numbers.mean())
    assert check["reference"]["std"] == pytest.approx(numbers.std(), rel=0.1)


@pytest.mark.parametrize(
    ("number", "name", "left_out"),
    [
        (1, "table-swag", "The values of kind"),
        (1, "regression-dropout", "The mix of predictions"),
        (1, "cnn-private", "Unfamiliar rows"),
        (1, "table-ensemble", "Unfamiliar rows"),
        (1, "cnn-laplace", "Columns"),
        (3, "bins", "The dates in seen"),
        (3, "window", "The gaps in gap"),
        (3, "fields", "Columns"),
    ],
)
def test_an_earlier_model_finds_no_drift_in_its_own_rows_and_says_what_it_cannot_check(number, name, left_out):
    model, data, _ = (MODELS | SINCE_FORMAT_3)[name]
    own = feduq.load(FORMATS / f"model-{number}" / name, model if callable(model) else None)
    result = feduq.monitor(own, data(300))
    assert not result["drift"]
    assert any(text.startswith(left_out) for text in result["left_out"])


@pytest.mark.parametrize("name", ["table-swag", "regression-dropout"])
def test_a_model_of_format_1_finds_a_moved_number(name):
    result = feduq.monitor(feduq.load(FORMATS / "model-1" / name), table(300).eval("size = size + 1"))
    assert moved(result) == ["size"]
    assert result["columns"][0]["reference"]["std"] == pytest.approx(0.5**0.5, rel=0.03)


def test_the_result_keeps_every_key_and_verdict_of_format_1():
    then, now = json.loads((FORMATS / "monitor-1.json").read_text()), monitored()

    def part_of(now, then):
        if isinstance(then, dict):
            return {key: part_of(now[key], own) for key, own in then.items() if key not in ("change", "left_out")}
        return [part_of(*pair) for pair in zip(now, then, strict=True)] if isinstance(then, list) else now

    assert_same(part_of(now, then), part_of(then, then))


def test_the_command_exits_with_3_on_drift_and_keeps_the_users_text_as_text(cli, tmp_path):
    predictor().save(tmp_path / "model")
    np.savez("images.npz", x=images(100)[0])
    NEW.to_csv("fresh.csv", index=False)
    NEW.assign(weight=2.2 * NEW["weight"], ward="<b>$x^$\x1b").to_csv("pounds.csv", index=False)
    status, said, _ = cli("monitor model pounds.csv --by ward --out out")
    assert (status, "weight: mean" in said, "\x1b" in said) == (3, True, False)
    written, page = Path("out/monitor.json").read_text(), Path("out/report.html").read_text(encoding="utf-8")
    assert json.loads(written) == feduq.monitor(predictor(), "pounds.csv", "ward")
    assert f"On {date.today()}, pounds.csv was checked for the model of &#34;outcome&#34;, against its training" in page
    plots = [base64.b64decode(own).decode() for own in re.findall(r'base64,([^"]+)', page)]
    assert (len(plots), "<b>" in page + plots[0], "&lt;b&gt;$x^$" in plots[0]) == (3, False, True)
    assert cli("monitor model fresh.csv --out out")[0] == cli("monitor model fresh.csv --out model --overwrite")[0] == 2
    assert Path("out/monitor.json").read_text() == written
    assert cli("monitor --out out --overwrite", str(FORMATS / "model-1/cnn-laplace"), "images.npz")[0] == 0


def test_a_calibrated_model_is_held_to_the_sites_columns_and_keeps_no_rare_value(tmp_path):
    def at_site(rows):
        return rows.assign(
            weight=rows["weight"] + 10, smoker=rows["smoker"].replace({"never": "pipe", "daily": "pipe"})
        )

    site = at_site(NEW)
    site.loc[:1, "smoker"] = "daily"
    feduq.calibrate(predictor(), site).save(tmp_path / "model")
    own, stored = feduq.load(tmp_path / "model"), (tmp_path / "model/model.json").read_text()
    result = feduq.monitor(own, at_site(patients(600, seed=5)))
    assert (result["drift"], result["reference"]) == (False, "site")
    assert by_name(result)["weight"]["reference"]["mean"] == pytest.approx(site["weight"].mean())
    assert by_name(result)["smoker"]["reference"]["shares"]["(rare at the site)"] == pytest.approx(2 / 600)
    assert set(moved(feduq.monitor(own, TRAIN))) == {"weight", "smoker"}
    assert "pipe" not in stored
    assert json.loads(stored)["site_columns"]["columns"]["smoker"]["counts"].count(None) == 2


def test_groups_can_be_ranges_of_a_number_or_months_without_a_day():
    groups, age = feduq.monitor(predictor(), NEW, by="age:65:80")["groups"], NEW["age"]
    expected = [("below 65", sum(age < 65)), ("65 to 80", sum(age.between(65, 79))), ("80 and above", sum(age >= 80))]
    assert [(group["name"], group["rows"]) for group in groups] == expected
    assert "age" not in by_name(groups[0])
    result = feduq.monitor(predictor(), NEW.assign(came=["Oct 2025", "Nov 2025"] * 300), by="came")
    assert (result["period"], [group["name"] for group in result["groups"]]) == ("month", ["2025-10", "2025-11"])


def test_findings_without_drift_are_sentences_that_say_why_an_excess_does_not_count():
    result = feduq.monitor(predictor(), NEW)
    result["flagged"] |= {"share": 0.095, "size": 0.18}
    flagged, predictions, *_ = drift_findings(result)
    assert flagged.text.endswith("The excess is too small to count as drift.")
    risk = predictor().predict(NEW).probabilities[:, 1].mean()
    assert predictions.text.startswith(f'The mean probability of "ill" is {risk:.1%}, against')


def test_no_figure_stands_for_few_rows_and_none_follows_from_the_total():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.normal(60, 9, 400), "chol": rng.normal(200, 30, 400)})
    predictor = feduq.fit("linear", frame.assign(y=frame.age > 60), target="y", rounds=1)
    wards = np.array(["icu", *["north"] * 199])
    told = []
    for age, chol in ((65, 7000), (80, 8000)):
        new = frame[:200].copy()
        new.loc[0, "age"], new.loc[1, "chol"] = age, chol
        result = feduq.monitor(predictor, new, by=wards)
        assert (result["groups"][0]["rows"], result["groups"][0]["columns"]) == (1, [])
        told.append({own["name"]: own["new"] for own in result["columns"]})
    assert told[0] == told[1]


def test_a_mostly_zero_column_beside_many_categories_is_usual_to_the_monitor_and_to_the_status():
    """In most categories fewer than `min_rows` rows have a loss, and their sum there must not leave."""

    def people(rows, seed):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame({name: rng.choice([*"abcdefgh"], rows) for name in ("job", "school", "town")})
        loss = np.where(rng.random(rows) < 0.06, rng.normal(1900, 400, rows).round(), 0)
        return frame.assign(loss=loss, age=(age := rng.normal(40, 10, rows)), y=age + rng.normal(0, 5, rows) > 40)

    train, new = people(1000, 0), people(2000, 1)
    with warnings.catch_warnings(action="ignore", category=feduq.FeduqWarning):
        model = feduq.fit("mlp", train, target="y", hidden=16, workers=2, rounds=3)
    assert not any(column["drift"] for column in feduq.monitor(model, train)["columns"])
    assert np.mean(model.predict(new[new["loss"] > 0]).status == "unfamiliar") < 0.75

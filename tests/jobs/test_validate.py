"""Leaving each worker out in turn."""

import json
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DOSE, OUTCOME, images, risks
from torch import nn

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.jobs.validate import assign_folds

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SITES = {name: risks(1500, seed) for seed, name in enumerate("abc")} | {"odd": risks(500, 9, shift=-2)}
SPLIT = OUTCOME | {"method": "global"}  # one model for each worker that is left out, and not five


@pytest.fixture(scope="module")
def validation():
    return feduq.validate("linear", SITES, subgroups="sex", **OUTCOME)


def test_a_workers_figures_are_those_of_a_fit_on_the_others(validation):
    for own in validation.left_out:
        others = {name: rows for name, rows in SITES.items() if name != own["worker"]}
        expected = feduq.evaluate(feduq.fit("linear", others, subgroups="sex", **OUTCOME), SITES[own["worker"]])
        for name in ("rows", "accuracy", "nll", "coverage", "calibration"):
            assert own[name] == pytest.approx(expected[name], rel=1e-6)
        assert own["auroc"] == pytest.approx(expected["auroc"], abs=1e-3)
        assert (own["status"], own["subgroups"]["sex"]["F"]["rows"]) == (
            expected["status"],
            expected["subgroups"]["sex"]["F"]["rows"],
        )


def test_recalibration_mends_the_site_that_differs(validation):
    odd = validation.to_frame().set_index("worker").loc["odd"]
    assert odd["calibration.intercept"] == pytest.approx(-2, abs=0.35)
    assert odd["recalibrated.calibration.intercept"] == pytest.approx(0, abs=0.1)
    assert odd["classes.no.coverage"] < 0.83 < 0.88 < odd["recalibrated.classes.no.coverage"]
    assert odd["rows"] == odd["alone.rows"] == odd["recalibrated.rows"] == 500


def test_the_model_alone_is_judged_on_rows_that_it_did_not_see():
    rng = np.random.default_rng(0)
    noise = [(rng.normal(size=(200, 60)), rng.integers(0, 2, 200)) for _ in range(2)]
    job = {"rounds": 30, "method": "global"}
    left_out = feduq.validate("mlp", noise, **job).left_out
    assert feduq.evaluate(feduq.fit("mlp", noise[:1], **job), noise[0])["auroc"] > 0.85  # it learns them by heart
    assert [own["alone"]["auroc"] for own in left_out] == pytest.approx([0.5, 0.5], abs=0.12)


def test_a_site_that_follows_its_own_rule_is_better_alone(tmp_path):
    reversed_ = SITES["c"].assign(marker=-SITES["c"]["marker"])[:500]
    validation = feduq.validate("linear", {"a": SITES["a"], "b": SITES["b"], "own": reversed_}, **SPLIT)
    assert validation.left_out[2]["auroc"] < 0.5 < 0.85 < validation.left_out[2]["alone"]["auroc"]
    validation.save(tmp_path / "out")
    assert "It is behind at own (" in (tmp_path / "out/report.html").read_text()


@given(st.lists(st.integers(1, 999), min_size=2, max_size=30))
def test_every_worker_is_left_out_once_in_folds_of_similar_size(sizes):
    row_counts = {f"w{number}": size for number, size in enumerate(sizes)}
    folds = assign_folds(row_counts, None)
    rows = [sum(row_counts[name] for name in fold) for fold in folds]
    assert sorted(name for fold in folds for name in fold) == sorted(row_counts)
    assert (len(folds), min(rows) > 0, max(rows) - min(rows) <= max(sizes)) == (min(10, len(sizes)), True, True)


def test_a_tiny_worker_and_a_class_of_one_worker_lose_nothing_else(tmp_path):
    sites = SITES | {"tiny": SITES["a"][:1], "odd": SITES["odd"].assign(outcome=["yes", "no", "unclear", "no"] * 125)}
    with pytest.warns(FeduqWarning, match="Without odd the model has other classes"):
        validation = feduq.validate("linear", sites, **SPLIT)
    validation.save(tmp_path / "out")
    odd, tiny = validation.left_out[3:]
    assert (odd["rows"], odd["accuracy"] <= 0.75, tiny["rows"], tiny["alone"], tiny["auroc"]) == (
        500,
        True,
        1,
        None,
        None,
    )


def test_the_overall_figures_join_what_the_sites_spell_differently(tmp_path):
    shouting = SITES["a"].assign(sex=SITES["a"]["sex"].str.lower()).rename(columns=str.upper)
    feduq.validate("linear", {"a": shouting, "b": SITES["b"]}, subgroups="sex", **SPLIT).save(tmp_path / "out")
    (overall,) = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    ((first, second),) = [own.values() for own in overall["subgroups"].values()]
    assert (first["rows"] + second["rows"], len(overall["importance"])) == (3000, 4)


def test_a_worker_that_cannot_judge_or_be_done_without_costs_only_its_own_figures(tmp_path):
    sites = {"a": SITES["a"], "b": SITES["b"], "lacking": SITES["c"].drop(columns="age")}
    with pytest.warns(FeduqWarning, match='no figures for lacking.* no column "age"'):
        validation = feduq.validate("linear", sites, **SPLIT)
    validation.save(tmp_path / "out")
    assert [own["worker"] for own in validation.left_out] == ["a", "b"]
    assert json.loads((tmp_path / "out/results.json").read_text())["failures"][0]["worker"] == "lacking"
    with pytest.warns(FeduqWarning, match="no figures for a. All training rows have"):
        validation = feduq.validate("linear", {"a": SITES["a"], "well": SITES["b"].assign(outcome="no")}, **SPLIT)
    validation.save(tmp_path / "one class")
    assert "miscalibrated for well (" in (tmp_path / "one class/report.html").read_text()


def test_sensitivity_is_about_one_class_in_all_folds(tmp_path):
    sites = {"high": risks(1500, shift=1.5), "low": risks(2000, 1, shift=-1.5)}
    feduq.validate("linear", sites, sensitivity=0.9, **OUTCOME).save(tmp_path / "out")
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert results["runs"][0]["positive"] == "yes"
    assert min(own["recalibrated"]["classes"]["yes"]["recall"] for own in results["left_out"]) > 0.89


def test_the_model_alone_starts_from_the_same_pretrained_weights():
    def model():
        return nn.Sequential(nn.Linear(30, 1).requires_grad_(False), nn.Linear(1, 2))

    x = np.random.default_rng(0).normal(size=(300, 30))
    weights = model().state_dict() | {"0.weight": torch.eye(30)[:1], "0.bias": torch.zeros(1)}
    left_out = feduq.validate(model, (x, x[:, 0] > 0), workers=2, rounds=10, start_from=weights).left_out
    assert min(own["alone"]["auroc"] for own in left_out) > 0.97


def test_random_parts_of_one_table_get_a_warning():
    with pytest.warns(FeduqWarning, match="no real sites"):
        feduq.validate("linear", SITES["a"][:200], folds=2, **OUTCOME | {"rounds": 1})


def test_regression_and_images(tmp_path):
    validation = feduq.validate("linear", SITES, folds=2, members=2, **DOSE)
    odd = validation.left_out[3]
    assert (odd["rmse"] > 9, odd["alone"]["rmse"] < 3.5, odd["recalibrated"]["rmse"] < 3.5) == (True, True, True)
    validation.save(tmp_path / "dose")
    assert "miscalibrated for odd (" in (tmp_path / "dose/report.html").read_text()
    pictures = feduq.validate("cnn", images(200), workers=2, rounds=4, width=4, method="mc-dropout", samples=2)
    pictures.save(tmp_path / "images")
    assert min(own["alone"]["auroc"] for own in pictures.left_out) > 0.9


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [([SITES["a"]], {}, "at least two"), (SITES, {"folds": 5}, "only 4 workers"), (SITES, {"epsilon": 3}, "epsilon")],
)
def test_what_cannot_be_validated_is_refused(data, settings, message):
    with pytest.raises(FeduqError, match=message):
        feduq.validate("linear", data, **OUTCOME, **settings)


def test_the_command_names_the_site_on_the_first_screen_and_its_config_repeats_it(cli):
    pd.concat(rows.assign(site=f"=<i>{name}") for name, rows in SITES.items()).to_csv("all.csv", index=False)
    line = "validate --train all.csv --target outcome --worker-column site --ignore dose --model linear --rounds 5"
    status, out, _ = cli(f"{line} --members 2 --out v")
    assert (status, "miscalibrated for =<i>odd (" in " ".join(out.split())) == (0, True)
    with open("v/report.html", encoding="utf-8") as file:
        page = file.read()
    assert re.search(r"miscalibrated for =&lt;i&gt;odd \(\d+% against \d+%\)[.,]", page[: page.index("<img")])
    assert "<i>" not in page
    assert pd.read_csv("v/results.csv")["worker"][0] == "'=<i>a"
    assert cli("validate --config v/config.toml --out again")[0] == 0
    with open("v/results.json") as first, open("again/results.json") as second:
        assert json.load(first, parse_constant=pytest.fail) == json.load(second)

import logging
import re
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from samples import blobs

import feduq
from feduq.encoders.feature import Feature
from feduq.inference.model_card import card, inputs
from feduq.inference.predictor import unwrap
from feduq.methods.registry import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")


def patients(rows, seed=0):
    rng = np.random.default_rng(seed)
    dose = rng.normal(size=rows)
    outcome = np.where(dose + rng.normal(size=rows) > 0, "ill", "well")
    return pd.DataFrame({"dose": dose, "ward": rng.choice(["east", "west"], rows), "outcome": outcome})


def fit(data=None, target="outcome", **settings):
    data = {"north": patients(300), "south": patients(200, 1)} if data is None else data
    return feduq.fit("linear", data, target=target, rounds=4, **settings)


@pytest.fixture
def card_of(tmp_path):
    def written(predictor):
        predictor.save(tmp_path / "model", overwrite=True)
        return (tmp_path / "model/README.md").read_text(encoding="utf-8")

    return written


def test_the_card_names_the_columns_the_workers_and_the_promises(card_of, caplog):
    with caplog.at_level(logging.INFO, "feduq"):
        text = card_of(fit(method="laplace", coverage=0.85, false_alarms=0.025, subgroups="ward", sensitivity=0.7))
    for part in (
        'predicts the column "outcome" as one of 2 classes: "ill", "well"',
        "| dose | number |",
        "| north | 300 |\n| south | 200 |",
        "a simulation on one machine",
        "Method: laplace",
        "at least 85% of the time, for each class",
        "at most 2.5% of the time",
        'each subgroup of "ward"',
        "At least 70% of the class",
        "without differential privacy",
        "Only `config.toml` does",
    ):
        assert part in text
    assert "Warnings about the data" not in text
    auroc = re.search(r"AUROC for the outcome is ([\d.]+) ", caplog.text)[1]
    assert f"1 is perfect | {auroc} |" in text


def test_after_calibrate_the_figures_are_those_of_the_sites_rows(card_of):
    site = patients(400, 2)
    predictor = feduq.calibrate(fit(), site, coverage=0.8, calibration_share=1)
    text, accuracy = card_of(predictor), np.mean(predictor.predict(site).labels == site["outcome"])
    assert "from 400 rows of the site that calibrated it" in text
    assert f"| Accuracy | {accuracy:.1%} |" in text
    assert "at least 80% of the time" in text


def test_a_regression_has_intervals_and_warns_that_it_is_no_better_than_the_mean(card_of):
    noise = patients(300).assign(amount=np.random.default_rng(5).normal(size=300))
    text = card_of(fit(noise, "amount", lr=2, workers=2))
    assert "Its interval holds the true value at least 90%" in text
    assert "**Warning.** The model does not beat always answering the mean" in text
    assert "ambiguous" not in text


def test_a_card_promises_no_more_than_the_model_keeps(card_of):
    text = card_of(fit(calibration_share=0))
    assert "**Nothing.**" in text
    assert "at least 90%" not in text
    assert "since no rows were held out" in text
    assert "every set holds every label" in card_of(fit(patients(30), workers=2, method="global"))
    start = fit().state_dicts()[0]
    assert "These are therefore only aims" in card_of(fit(start_from=start))


def test_the_warnings_about_the_data_are_on_the_card_without_files_or_cells(card_of, tmp_path):
    north, south = (patients(300, seed).eval("weight = 70 + 5 * dose") for seed in (0, 1))
    north.loc[7, "dose"], south["weight"] = 98765, 2.2 * south["weight"]
    files = [tmp_path / "north.csv", tmp_path / "south.csv"]
    for rows, file in zip((north, south), files, strict=True):
        rows.to_csv(file, index=False)
    with pytest.warns(feduq.FeduqWarning) as warned:
        card_of(fit(files))
    said, text = str([str(own.message) for own in warned]), card_of(feduq.load(tmp_path / "model"))
    assert 'Some values of "dose" lie far from all others' in text
    assert re.search(r'The unit or the coding of .*"weight".* may differ at \w+th', text)
    for private in ("north.csv", "98765", '" averages'):
        assert (private in said, private in text + (tmp_path / "model/model.json").read_text()) == (True, False)


@pytest.mark.parametrize(
    ("usual", "shown"), [((2018.98, 2021.01), "2,018.98 to 2,021.01"), ((-1e-9, 564.2), "0 to 564")]
)
def test_a_usual_range_keeps_three_digits_of_its_width(usual, shown):
    assert inputs._values(Feature("year", "number", usual=usual)) == shown


def test_a_private_model_gives_its_budget_and_what_lies_outside_it(card_of):
    predictor = feduq.fit("linear", blobs(200), workers=2, rounds=2, epsilon=3)
    text, spent = card_of(predictor), unwrap(predictor).record.remarks["epsilon"]
    assert spent <= float(re.search(r"ε = ([\d.]+) at δ = 1e-05", text)[1]) < spent + 0.0011
    assert "they would be outside the privacy budget" in text
    assert "Rows by class" not in text
    assert "does not cover the rows that it was later" in card_of(feduq.calibrate(predictor, blobs(90, seed=1)))


def test_the_users_text_stays_text(card_of):
    column, label, worker = "a|b <img src=x> `c` $d$", "[x](http://y.example) **z** _w_ &lt;", "north\\|\n# ~~n~~"
    rows = patients(200).rename(columns={"dose": column}).replace({"ill": label})
    html = MarkdownIt().enable(["table", "strikethrough"]).render(card_of(fit({worker: rows, "south": rows})))
    assert "<td>a|b &lt;img src=x&gt; `c` $d$</td>" in html
    assert "<td>[x](http://y.example) **z** _w_ &amp;lt;</td>" in html
    assert "<td>north\\| # ~~n~~</td>" in html
    assert not re.search("<(img|a|em|s)[ >]", html)


@pytest.mark.parametrize("number", [1])
def test_a_model_of_an_older_format_gets_a_card_when_it_is_saved_again(card_of, number):
    for name in ("table-swag", "regression-dropout", "cnn-private"):
        assert "There are none" in card_of(feduq.load(Path(__file__).parents[1] / f"formats/model-{number}/{name}"))


def test_every_built_in_method_is_explained():
    assert card._METHODS.keys() == METHODS.keys()


def test_rows_that_may_have_trained_the_model_are_not_called_held_out(card_of, tmp_path):
    card_of(feduq.calibrate(fit(calibration_share=0), patients(300)[:250]))
    text = card_of(feduq.load(tmp_path / "model"))
    assert "If any of them trained it, no promise holds.\n\nThese are therefore only aims" in text
    assert "held out of training" not in text


def test_few_groups_qualify_the_promise_and_the_figures_until_a_site_calibrates_anew(card_of):
    rows = patients(600).assign(person=np.arange(600) // 20, amount=lambda own: 2 * own["dose"] + 0.1)
    predictor = fit(rows, "amount", group="person", workers=2, method="global")
    text, held = card_of(predictor), unwrap(predictor).record.held_out["rows"]
    assert "**Warning.** Too few groups for a coverage of 0.9" in text
    assert f"{held} rows, or {held / 600:.0%}, were held out" in text
    assert 'Rows with the same "person" were kept together' in text
    assert "95% interval" not in text.partition("## Coefficients")[0]
    assert "Too few groups" not in card_of(feduq.calibrate(predictor, rows[:400].assign(person=range(100, 500))))


def test_a_sensitivity_that_is_kept_by_one_answer_for_all_is_on_the_card(card_of):
    assert "for the sensitivity, so every answer is" in card_of(fit(sensitivity=0.99, method="global"))


def test_the_columns_table_has_the_commonest_value_first_and_no_blank(card_of):
    rows = patients(500).assign(
        ward=np.repeat(["east", "west", "north"], [20, 380, 100]),
        town=[f"town {row % 25}" for row in range(500)],
        seen=pd.Timestamp("2021-01-01") + pd.to_timedelta(np.arange(500) % 300, "D"),
    )
    text = card_of(fit((rows, rows.pop("outcome")), None, workers=1, missing="dose:0", holdout_by="row"))
    assert "| ward | category | west, north, east |" in text
    assert "| town | category | 25 values that the model knows only by a hash |" in text
    assert re.search(r"\| seen \| date \| 2021-01-\d\d to 2021-10-\d\d \|", text)
    for part in ('"dose:0"', 'predicts the column "outcome"', f"feduq {version('feduq')} wrote"):
        assert part in text

"""Coefficients are held to statsmodels on the pooled rows."""

import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from plain_fits import cohort, expected_coefficients

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.encoders.registry import encoder_for
from feduq.inference.coefficients import coefficient_table
from feduq.inference.predictor import unwrap
from feduq.jobs import coefficients

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

COLUMNS = ["age", "chol", "ward"]
TARGETS = {"ill": {}, "cost": {}, "days": {"event": "died"}}


def fitted(frame, target="ill", columns=COLUMNS, model="linear", **more):
    more = {"method": "global", "rounds": 1, "workers": 3} | TARGETS.get(target, {}) | more
    named = [more[name] for name in ("event", "group") if name in more]
    return feduq.fit(model, frame[[*columns, target, *named]], target=target, **more)


@cache
def usual():
    return fitted(cohort())


def design(frame):
    levels = {f"ward = {name}": frame.ward == name for name in "ac"}
    plain = {"age": frame.age, "chol": frame.chol.fillna(frame.chol.mean())}
    return pd.DataFrame(plain | levels | {"chol missing": frame.chol.isna()}).astype(float)


def assert_agrees(predictor, expected):
    pd.testing.assert_frame_equal(predictor.coefficients(), expected, check_names=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("target", TARGETS)
def test_estimates_and_intervals_are_those_of_the_pooled_rows(target, grouped):
    frame = cohort()
    # The families are dealt to the workers by their wards, and so most of them lie at several.
    more = {"group": "family", "worker_column": "home", "workers": None} if grouped else {}
    predictor = fitted(frame.assign(home=frame.ward), target, COLUMNS + ["home"] * grouped, **more)
    cuts = getattr(unwrap(predictor).schema.task, "cuts", None)
    assert_agrees(predictor, expected_coefficients(frame, design(frame), target, cuts, grouped))


def test_a_flat_array_has_terms_too_however_far_its_columns_lie_from_zero():
    frame = cohort()
    x = pd.DataFrame({"x[0]": 1e6 + frame.age, "x[1]": frame.cost / 1e4})
    predictor = feduq.fit("linear", (x.to_numpy(), frame.ill.to_numpy()), method="global", rounds=1, workers=2)
    expected = expected_coefficients(frame, x - [1e6, 0], "ill")
    np.testing.assert_allclose(predictor.coefficients().loc[x.columns], expected.loc[x.columns], rtol=1e-5, atol=1e-7)


def test_the_odds_are_those_of_positive_and_the_card_names_it(tmp_path):
    predictor = fitted(cohort(), positive="no")
    np.testing.assert_allclose(predictor.coefficients().estimate, -usual().coefficients().estimate, rtol=1e-6)
    predictor.save(tmp_path / "m")
    assert 'Odds ratios of "no"' in (tmp_path / "m/README.md").read_text()


def test_they_outlast_saving_and_calibrate_and_stand_on_the_card(tmp_path):
    feduq.calibrate(usual(), cohort(1)[[*COLUMNS, "ill"]]).save(tmp_path / "m")
    table, card = feduq.load(tmp_path / "m").coefficients(), (tmp_path / "m/README.md").read_text()
    pd.testing.assert_frame_equal(table, usual().coefficients())
    assert "| ward = a | {:#.3g} | {:#.3g} to {:#.3g} |".format(*np.exp(table.loc["ward = a"])) in card
    assert all(words in card for words in ('Odds ratios of "yes"', 'commonest: "ward = b"', "column's mean"))


def test_rare_collinear_and_separated_terms_are_named_and_the_others_stay_right():
    frame = cohort()
    sure = (frame.ill == "yes") & (frame.index % 8 == 0)
    frame = frame.assign(rare=1 * (frame.index < 4), months=12 * frame.age + 3, sure=1 * sure)
    with warnings.catch_warnings(record=True, action="always") as said:
        predictor = fitted(frame, columns=[*COLUMNS, "rare", "months", "sure"])
    said = " ".join(str(own.message) for own in said)
    assert '"months" has no coefficient, since it is collinear with "age".' in said
    assert 'No finite coefficient exists for "sure":' in said
    with pytest.warns(FeduqWarning, match='Fewer than 5 rows move .*"rare"'):
        assert_agrees(predictor, expected_coefficients(frame[~sure], design(frame)[~sure], "ill"))


def test_a_perfect_separation_gives_no_numbers_and_keeps_the_model():
    frame = cohort().assign(ill=lambda own: np.where(own.age > 55, "yes", "no"))
    with pytest.warns(FeduqWarning, match="no coefficients, but predicts"):
        predictor = fitted(frame)
    assert len(predictor.predict(frame).labels) == len(frame)
    with pytest.raises(FeduqError, match=r'"age".*separation'):
        predictor.coefficients()


def test_a_site_that_fails_costs_only_the_coefficients(monkeypatch):
    def fail(*_):
        raise FeduqError("/some/path is gone.")

    monkeypatch.setattr(coefficients, "pooled_coefficients", fail)
    with pytest.raises(FeduqError, match=r"coefficients\. A site did not send its sums"):
        fitted(cohort()).coefficients()


def test_a_model_without_them_says_why():
    record = replace(unwrap(usual()).record, coefficients=None)
    schema = record.setup.schema

    def having(**parts):
        return replace(record, setup=replace(record.setup, schema=replace(schema, **parts)))

    wide = replace(schema.features[-1], categories=tuple(map(str, range(502))))
    cases = {
        "format 3": record,
        "epsilon": replace(record, config={"epsilon": 1.0}),
        'this one is "mlp"': replace(
            record, setup=replace(record.setup, model=replace(record.setup.model, name="mlp"))
        ),
        "two classes": having(task=replace(schema.task, classes=(1, 2, 3))),
        "make 501": having(encoder=schema.encoder.with_features([wide])),
        "not images": having(encoder=encoder_for(np.zeros((2, 8, 8), np.uint8))),
    }
    for words, own in cases.items():
        with pytest.raises(FeduqError, match=words):
            coefficient_table(own)

"""Subgroups, the cap on errors, sensitivity, true risks and false alarms, each on rows that the model never saw."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import DOSE, OUTCOME, blobs, risks
from scipy import stats
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.calibration import promises as error_bound
from feduq.calibration.conformal import EDGES, tolerance_bound
from feduq.calibration.scaling import Scaling, log_loss, recalibrate_probabilities

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
TRAIN, TEST = risks(12_000), risks(20_000, 1)
YES = (TEST["outcome"] == "yes").to_numpy()


def fit(frame=TRAIN, **settings):
    return feduq.fit("linear", frame, **{"workers": 3} | OUTCOME | settings)


def said_by(function, *arguments, **settings):
    with warnings.catch_warnings(record=True, action="always") as said:
        function(*arguments, **settings)
    return " ".join(str(warning.message) for warning in said)


def test_each_class_is_covered_in_each_subgroup_only_if_that_is_asked_for():
    def coverages(predictor):
        covered = pd.Series(predictor.predict(TEST).sets[np.arange(len(TEST)), YES.astype(int)])
        return pd.concat(
            [covered.groupby([by, YES]).mean() for by in (TEST["sex"], np.digitize(TEST["age"], [40, 70]))]
        )

    promised = fit(subgroups=["sex", "AGE:40:70"], calibration_share=0.6)
    # Few young patients are ill, so that cell's threshold varies by some points from split to split.
    assert coverages(fit()).min() < 0.82 < 0.86 < coverages(promised).min()
    subgroups = feduq.evaluate(promised, TEST)["subgroups"]
    assert {column: list(own) for column, own in subgroups.items()} == {
        "sex": ["F", "M"],
        "age": ["below 40", "40 to 70", "70 and above"],
    }
    oldest = feduq.evaluate(promised, TEST[TEST["age"] >= 70])
    for name in ("rows", "auroc", "coverage", "calibration", "nll"):
        assert subgroups["age"]["70 and above"][name] == pytest.approx(oldest[name])


def test_intervals_are_promised_in_subgroups_of_a_column_that_is_no_input():
    predictor = fit(**DOSE | {"ignore": "outcome,site,sex"}, subgroups="sex", calibration_share=0.3)
    p = predictor.predict(TEST)
    covered = (p.lower <= TEST["dose"]) & (TEST["dose"] <= p.upper)
    assert covered.groupby(TEST["sex"]).mean().tolist() == pytest.approx([0.9, 0.9], abs=0.025)
    with pytest.raises(FeduqError, match='no column "sex", which the model needs for its subgroups'):
        predictor.predict(TEST.drop(columns="sex"))


def test_a_subgroup_that_calibration_never_saw_gets_every_label():
    rows = TEST[:3].assign(marker=4.0, sex=["f", "X", None])
    assert fit(subgroups="sex").predict(rows).sets.sum(1).tolist() == [1, 2, 2]


def test_the_held_out_share_grows_with_the_rarest_class_of_a_subgroup():
    rarest = TRAIN.groupby([TRAIN["age"] >= 70, "outcome"]).size().min()
    share = fit(subgroups="age:70", rounds=1, method="global").config["calibration_share"]
    assert share == math.ceil(100 * 90 / rarest * 1.5) / 100


def test_too_few_rows_in_a_subgroup_give_a_warning_with_the_number_needed():
    with pytest.warns(
        FeduqWarning, match=r"each class in each subgroup needs 9 rows.* age 88 and above has \d of class no"
    ):
        fit(TRAIN[:1500], subgroups="age:88")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subgroups": "marker"}, "give cut points"),
        ({"subgroups": "sex:1"}, "Cut points in subgroups need numbers"),
        ({"subgroups": "age:70:40"}, "rising order"),
        ({"subgroups": "agee"}, 'Did you mean "age"'),
        ({"subgroups": "outcome"}, "names the target"),
        ({"subgroups": "age:40,Age:70"}, "twice"),
        ({"max_error": 0.1, "calibration_share": 0}, "must be above 0"),
        ({"sensitivity": 0.8, "epsilon": 3}, "epsilon"),
        ({"max_error": 0.1, **DOSE}, "needs classes"),
        ({"sensitivity": 80}, "below 1"),
    ],
)
def test_a_promise_that_cannot_be_made_is_refused(settings, message):
    with pytest.raises(FeduqError, match=message):
        fit(TRAIN[:300], **settings)


@pytest.mark.parametrize("settings", [{"subgroups": "x"}, {"sensitivity": 0.8}])
def test_subgroups_need_a_table_and_sensitivity_two_classes(settings):
    with pytest.raises(FeduqError, match=r"columns of a table|needs two classes"):
        feduq.fit("linear", blobs(90), **settings)


@given(st.integers(0, 400), st.floats(0.02, 0.4), st.integers(0, 99))
def test_the_error_bound_takes_the_lowest_threshold_that_scipys_binomial_test_passes(rows, cap, seed):
    rng = np.random.default_rng(seed)
    odds, labels = rng.normal(3, 2, rows), rng.integers(0, 2, rows)
    wrong = rng.random(rows) < 1 / (1 + np.exp(odds + labels))
    counts = error_bound.count_answers(*map(torch.from_numpy, (odds, labels, wrong)), 2, cap)
    for label, found in enumerate(error_bound.least_log_odds(counts, cap)):
        passing = [math.inf]
        for threshold in error_bound.grid(cap).tolist():
            kept = wrong[(labels == label) & (odds >= threshold)]
            if len(kept) and stats.binomtest(int(kept.sum()), len(kept), cap, "less").pvalue <= 0.1 / 20:
                passing.append(threshold)
        assert found == min(passing)


def test_the_error_bound_seldom_passes_answers_that_are_a_little_too_often_wrong():
    rng, labels, passed = np.random.default_rng(0), torch.zeros(500, dtype=torch.int64), 0
    for _ in range(300):
        odds, wrong = torch.from_numpy(rng.normal(2, 2, 500)), torch.from_numpy(rng.random(500) < 0.101)
        passed += error_bound.least_log_odds(error_bound.count_answers(odds, labels, wrong, 1, 0.1), 0.1) < math.inf
    assert 0 < passed < 30


def test_ok_answers_of_each_class_keep_the_cap():
    p = fit(max_error=0.08).predict(TEST)
    for label in ("no", "yes"):
        ok = (p.status == "ok") & (p.labels == label)
        assert ok.mean() > 0.15
        assert (TEST["outcome"][ok] != label).mean() <= 0.08


def test_a_class_that_can_never_be_ok_is_named_with_the_answers_that_it_needs():
    with pytest.warns(FeduqWarning, match='"no", "yes" can be ok.* takes 528 such answers'):  # 0.99 ** 528 < 0.005
        predictor = fit(TRAIN[:600], max_error=0.01)
    assert "ok" not in predictor.predict(TEST).status


def test_fit_says_how_often_ok_was_wrong_and_warns_only_where_that_is_often(caplog):
    with caplog.at_level("INFO", "feduq"):
        assert "often wrong" in said_by(fit, ignore="dose,site,marker")
    assert "of those are wrong (by predicted class" in caplog.text
    assert not said_by(feduq.fit, "linear", blobs(2000, spread=0.5))


@given(st.integers(1, 300), st.floats(0.5, 0.99))
def test_the_tolerance_bound_is_the_lowest_rank_that_reaches_the_level_nine_times_in_ten(rows, level):
    # The share of new scores below the one of rank k has a beta distribution.
    ranks = [k for k in range(1, rows + 1) if stats.beta(k, rows + 1 - k).sf(level) >= 0.9 - 1e-12]
    assert tolerance_bound(np.arange(rows), level) == (EDGES[ranks[0] - 1] if ranks else math.inf)


@pytest.mark.parametrize(
    ("shift", "more", "found"), [(-4.5, {}, "yes"), (4.5, {}, "no"), (4.5, {"positive": "yes"}, 1)]
)
def test_sensitivity_finds_that_share_of_the_positive_class_and_leaves_the_risks_alone(shift, more, found):
    train, test = risks(12_000, shift=shift), risks(20_000, 1, shift)
    plain, decided = (fit(train, calibration_share=0.4, sensitivity=own, **more) for own in (None, 0.8))
    assert 0.79 < feduq.evaluate(decided, test)["classes"][str(found)]["recall"] < 0.88
    np.testing.assert_array_equal(decided.predict(test).probabilities, plain.predict(test).probabilities)


@pytest.mark.parametrize(("share", "tolerance"), [(None, 0.01), (0, 0.025)])
def test_class_weights_move_the_labels_but_not_the_risks(share, tolerance):
    train, test = risks(12_000, shift=-4.5), risks(20_000, 1, -4.5)
    plain, weighted = (
        feduq.evaluate(fit(train, class_weight=own, calibration_share=share), test) for own in (None, "balanced")
    )
    assert weighted["calibration"]["predicted"] == pytest.approx(weighted["calibration"]["observed"], abs=tolerance)
    assert plain["classes"]["yes"]["recall"] < 0.5 < 0.8 < weighted["classes"]["yes"]["recall"]


def test_a_model_that_is_no_better_than_the_baseline_gets_a_warning():
    useless = {"ignore": "dose,site,marker,age"}
    said = said_by(fit, risks(4000, shift=-4), **useless)
    assert 'does not beat always answering the commonest class, "no"' in said
    assert 'never predicts "yes"' in said
    said = said_by(feduq.compare, "linear", risks(900), methods="global", **DOSE | {"ignore": "outcome,site,marker"})
    assert "does not beat always answering the mean" in said
    assert "always answering" not in said_by(fit) + said_by(fit, **DOSE)


@pytest.mark.parametrize(
    ("classes", "rows", "start"), [(2, 200, Scaling()), (4, 60, Scaling(0.3, (1, 0, -2, 0))), (2, 0, Scaling(2))]
)
def test_recalibration_finds_scipys_optimum(classes, rows, start):
    rng = np.random.default_rng(0)
    p = torch.from_numpy(rng.dirichlet(np.ones(classes), rows))
    y = torch.from_numpy(np.where(rng.random(rows) < 0.6, p.numpy().argmax(1), 0))
    logits = start.logits(p).numpy()

    def loss(point):
        prior = 2 * np.log1p((point[0] - 1) ** 2 / (4 * 0.25**2)) + (point[1:] ** 2).sum()
        return prior - log_softmax(point[0] * logits + point[1:], 1)[np.arange(rows), y].sum()

    slope, *bias = minimize(loss, np.eye(1 + classes)[0]).x
    found = recalibrate_probabilities(lambda scaling: log_loss(scaling.logits(p), y), start)
    expected = start.then(slope, bias)
    assert (found.temperature, *found.bias) == pytest.approx((expected.temperature, *expected.bias), abs=2e-3)


@pytest.mark.parametrize("kind", ["gaps", "categories"])
def test_unseen_values_that_are_common_do_not_raise_more_false_alarms_than_was_asked(kind):
    def table(rows, seed):
        rng = np.random.default_rng(seed)
        x, odd = rng.normal(size=(rows, 60)), rng.random((rows, 60)) < 0.002
        cells = np.where(odd, np.nan, x) if kind == "gaps" else np.where(odd, "odd", np.where(x > 0, "up", "down"))
        return pd.DataFrame(cells).add_prefix("c").assign(y=x[:, 0] > 0)

    new = table(1000, 99)
    fits = [feduq.fit("linear", table(300, seed), target="y", workers=2, rounds=2, seed=seed) for seed in range(6)]
    assert np.mean([own._model.schema.novel(own._model.read(new).x).any(1) for own in fits]) > 0.055
    assert np.mean([own.predict(new).status == "unfamiliar" for own in fits]) < 0.06


@pytest.mark.parametrize("seed", range(3))
def test_a_few_lone_gaps_in_a_small_table_leave_a_wild_value_unfamiliar(seed):
    frame = risks(200, seed)
    frame.loc[0, "marker"] = frame.loc[1, "noise"] = frame.loc[2, "age"] = np.nan
    assert fit(frame, seed=seed).predict(TEST[:1].assign(age=5000)).status == "unfamiliar"


@pytest.mark.parametrize("direction", [0, -1])
def test_recalibration_reaches_the_mean_risk_where_the_slope_is_at_its_bound(direction):
    rng = np.random.default_rng(0)
    z = rng.normal(1, 3, 3000)
    y, p = torch.from_numpy(rng.random(3000) < expit(direction * z - 2)).long(), torch.from_numpy(expit([-z, z]).T)
    scaling = recalibrate_probabilities(lambda own: log_loss(own.logits(p), y), Scaling())
    assert float(scaling.logits(p).softmax(1)[:, 1].mean()) == pytest.approx(float(y.double().mean()), abs=0.003)

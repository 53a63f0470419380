"""The figures of the outcome, against slow loops, scikit-learn and SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from samples import DOSE, OUTCOME, risks
from scipy import stats
from scipy.optimize import brentq
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import confusion_matrix, roc_auc_score

import feduq
from feduq.calibration.confidence_intervals import auroc_and_variance, auroc_interval, wilson_interval

SCORES = st.lists(st.integers(0, 6), min_size=2, max_size=12)


def judged(p, y):
    """The figures of given probabilities [N, K]."""
    return feduq.evaluate(lambda x: p[x[:, 0].astype(int)][None], (np.arange(len(y), dtype=float)[:, None], y))


@given(SCORES, SCORES)
def test_the_variance_of_an_auroc_is_delongs(negatives, positives):
    wins = np.array([[(p > n) + (p == n) / 2 for n in negatives] for p in positives])
    variance = wins.mean(1).var(ddof=1) / len(positives) + wins.mean(0).var(ddof=1) / len(negatives)
    assert auroc_and_variance(np.array(negatives), np.array(positives)) == pytest.approx((wins.mean(), variance))


def test_the_interval_of_an_auroc_is_near_scipys_bootstrap_and_holds_the_truth_95_times_in_100():
    rng, truth = np.random.default_rng(0), stats.norm.cdf(1 / np.sqrt(2))
    draws = [(rng.normal(0, 1, 150), rng.normal(1, 1, 60)) for _ in range(1000)]
    intervals = np.array([auroc_interval(*auroc_and_variance(*draw)) for draw in draws])
    assert np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) == pytest.approx(0.95, abs=0.02)

    def auroc(negatives, positives, axis):
        return stats.mannwhitneyu(positives, negatives, axis=axis).statistic / 9000

    expected = stats.bootstrap(draws[0], auroc, n_resamples=3000, random_state=0).confidence_interval
    assert intervals[0] == pytest.approx(expected, abs=0.008)


@given(st.integers(0, 30), st.integers(1, 30))
def test_the_interval_of_a_share_is_wilsons(events, others):
    expected = stats.binomtest(events, events + others).proportion_ci(method="wilson")
    assert wilson_interval(events / (events + others), events + others) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("slope", "intercept"), [(1, 0), (0.4, 0.8), (2, -3)])
def test_calibration_slope_and_intercept_are_those_of_logistic_regressions(slope, intercept):
    rng = np.random.default_rng(1)
    z = rng.normal(0, 2, 3000)
    y = (rng.random(3000) < expit(slope * z + intercept)).astype(int)
    run = judged(np.column_stack([expit(-z), expit(z)]), y)
    fitted = LogisticRegression(C=1e12, tol=1e-10).fit(z[:, None], y)
    in_the_large = brentq(lambda b: (expit(z + b) - y).sum(), -9, 9)
    expected = {
        "slope": fitted.coef_.item(),
        "intercept": in_the_large,
        "predicted": expit(z).mean(),
        "observed": y.mean(),
    }
    assert run["calibration"] == pytest.approx(expected, abs=3e-3)
    p, x = fitted.predict_proba(z[:, None]).prod(1), np.column_stack([z, z * 0 + 1])
    error = np.sqrt(np.linalg.inv(x.T @ (x * p[:, None]))[0, 0])
    assert np.diff(run["intervals"]["slope"]).item() == pytest.approx(2 * 1.96 * error, rel=0.01)
    assert run["auroc"] == pytest.approx(roc_auc_score(y, z))
    assert run["baseline"] == {"accuracy": max(y.mean(), (1 - y).mean())}
    curve = run["curves"]["calibration"]
    assert (np.dot(curve["rows"], curve["observed"]), len(curve["rows"])) == (pytest.approx(y.sum()), 10)


def test_figures_that_the_rows_leave_undefined_are_null():
    p = np.array([[0.9, 0.1], [0.8, 0.2], [0.3, 0.7], [0.1, 0.9]])
    separated, alike = judged(p, np.array([0, 0, 1, 1])), judged(p, np.array([1, 1, 1, 1]))
    assert (separated["auroc"], separated["intervals"]["auroc"], separated["calibration"]["slope"]) == (1, None, None)
    assert (alike["auroc"], alike["calibration"]["intercept"], alike["calibration"]["observed"]) == (None, None, 1)


def test_with_more_classes_the_auroc_is_the_mean_and_the_calibration_is_that_of_the_confidence():
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.ones(4), 500)
    y = (p.cumsum(1) < rng.random((500, 1))).sum(1)
    run, right = judged(p, y), p.argmax(1) == y
    assert run["auroc"] == pytest.approx(roc_auc_score(y, p, multi_class="ovr"))
    assert run["confusion"] == confusion_matrix(y, p.argmax(1)).tolist()
    fitted = LogisticRegression(C=1e12, tol=1e-10).fit(logit(p.max(1))[:, None], right)
    assert run["calibration"]["slope"] == pytest.approx(fitted.coef_.item(), abs=3e-3)
    surest = right[np.argsort(-p.max(1))]
    curve = run["curves"]["answered"]
    assert curve["accuracy"] == pytest.approx([surest[: round(500 * share)].mean() for share in curve["share"]])


def test_a_regressions_calibration_is_that_of_a_straight_line():
    predictor, test = feduq.fit("linear", risks(600), workers=2, **DOSE), risks(400, 1, shift=1)
    run, mean, y = feduq.evaluate(predictor, test), predictor.predict(test).mean, test["dose"].to_numpy()
    line = stats.linregress(mean, y)
    assert run["calibration"]["slope"] == pytest.approx(line.slope)
    assert np.diff(run["intervals"]["slope"]).item() == pytest.approx(2 * 1.96 * line.stderr, rel=1e-3)
    assert np.diff(run["intervals"]["intercept"]).item() == pytest.approx(2 * 1.96 * stats.sem(y - mean), rel=1e-3)
    assert (run["calibration"]["intercept"], run["baseline"]["rmse"]) == pytest.approx(((y - mean).mean(), y.std()))


def test_importance_ranks_the_columns_as_the_risk_does():
    importance = feduq.evaluate(feduq.fit("linear", risks(2000), workers=2, **OUTCOME), risks(900, 1))["importance"]
    assert list(importance)[:2] == ["marker", "age"]
    assert importance["age"] > 0.2 > 10 * max(abs(importance["noise"]), abs(importance["sex"]))

import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import torch.nn.functional as F
from matplotlib.figure import Figure
from samples import blobs, net
from sklearn.base import clone
from sklearn.calibration import CalibrationDisplay
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_regressors_train, parametrize_with_checks

import feduq
from feduq.inference.predictor import unwrap
from feduq.sklearn import FederatedClassifier, FederatedRegressor

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")

TINY = {"model": "linear", "workers": 2, "rounds": 4, "engine": "loop"}
EXPECTED_FAILURES = {
    FederatedClassifier: {"check_class_weight_classifiers": 'class_weight takes "balanced", and no dict of weights'}
}


@parametrize_with_checks(
    [kind(**TINY | {"rounds": 2, "members": 2}) for kind in (FederatedClassifier, FederatedRegressor)],
    expected_failed_checks=lambda estimator: EXPECTED_FAILURES.get(type(estimator), {}),
    xfail_strict=True,
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_default_settings_learn_scikit_learns_small_regression():
    check_regressors_train("FederatedRegressor", FederatedRegressor())


def patients(rows=240):
    rng = np.random.default_rng(0)
    ward, dose = rng.choice(["east", "west"], rows), rng.normal(size=rows)
    table = pd.DataFrame({"dose": np.where(rng.random(rows) < 0.1, np.nan, dose), "ward": ward})
    return table, np.where(ward == "east", "ill", "well"), np.resize(["north", "south", "north"], rows)


def test_a_table_with_gaps_and_words_gives_the_answers_of_fit():
    x, y, site = patients()
    estimator = FederatedClassifier("linear", rounds=4, method="laplace").fit(x, y, workers=site)
    parts = {name: (x[site == name], y[site == name]) for name in ("north", "south")}
    expected = feduq.fit("linear", parts, rounds=4, method="laplace").predict(x)
    np.testing.assert_array_equal(estimator.predict_proba(x), expected.probabilities)
    np.testing.assert_array_equal(estimator.predict(x), expected.labels)
    with pytest.warns(UserWarning, match="feature names"):
        np.testing.assert_array_equal(estimator.predict_proba(x.to_numpy()), expected.probabilities)


def test_columns_of_x_may_hold_the_workers_and_the_groups():
    x, y, site = patients()
    x = x.assign(site=site, Y=np.arange(240) // 2)
    estimator = FederatedClassifier("linear", rounds=4, worker_column="site", group="Y").fit(x, y == "ill")
    trained = unwrap(estimator.predictor_)
    assert trained.record.workers == {"north": 160, "south": 80}
    assert [feature.name for feature in trained.schema.features] == ["dose", "ward"]
    assert estimator.predict(x).dtype == bool
    assert estimator.score(x, y == "ill") > 0.9
    assert estimator.fit(x, np.where(y == "ill", "01", "2")).predict(x[:1]) in ("01", "2")


def test_cross_validation_passes_each_folds_workers_on():
    x, y, site = patients()
    found = cross_validate(FederatedClassifier(**TINY), x, y, cv=2, params={"workers": site}, return_estimator=True)
    assert found["test_score"].min() > 0.9
    counts = [unwrap(own.predictor_).record.workers for own in found["estimator"]]
    assert {name: counts[0][name] + counts[1][name] for name in counts[0]} == {"north": 160, "south": 80}


def test_a_grid_search_over_a_pipeline_finds_the_rate_that_learns():
    x = np.random.default_rng(0).normal(size=(200, 3))
    pipeline = make_pipeline(StandardScaler(), FederatedRegressor(method="global", **TINY))
    search = GridSearchCV(pipeline, {"federatedregressor__lr": [1e-6, 0.1]}, cv=2, error_score="raise")
    search.fit(x, x[:, 0], federatedregressor__workers=np.arange(200) % 3)
    assert search.best_params_ == {"federatedregressor__lr": 0.1}
    mean, std = search.best_estimator_.predict(x, return_std=True)
    assert 0.5 < np.mean(((mean - x[:, 0]) / std) ** 2) < 2


def test_scorers_and_the_calibration_display_take_the_second_class_as_positive():
    x, y, _ = patients()
    assert cross_val_score(FederatedClassifier(**TINY), x, y, cv=2, scoring="roc_auc").min() > 0.9
    display = CalibrationDisplay.from_estimator(FederatedClassifier(**TINY).fit(x, y), x, y, ax=Figure().subplots())
    assert display.prob_true[0] < 0.1 < 0.9 < display.prob_true[-1]


def evidence(outputs):
    return F.normalize(F.softplus(outputs) + 1, 1)


def margin(samples, predictor):
    return np.ptp(samples.mean(0), axis=1) / len(predictor.classes)


def test_estimators_with_ones_own_code_or_a_predictor_to_start_from_clone_and_pickle(tmp_path):
    (x, y), brief = blobs(90), {"workers": 2, "rounds": 1}
    (tmp_path / "own.py").write_text("import samples\n\ndef net():\n    return samples.net()")
    method = feduq.Method("evidence", "swag", link=evidence, swag_steps=2)
    first = FederatedClassifier(net, method=method, scores={"margin": margin}, **brief).fit(x, y)
    second = clone(FederatedClassifier(start_from=first.predictor_, rounds=1)).fit(x, y)
    third = FederatedClassifier(f"{tmp_path}/own.py:net", **brief).fit(x, y)
    del sys.modules["feduq_model_own"]  # as in another process
    for estimator in (first, second, third):
        again, expected = pickle.loads(pickle.dumps(estimator)), vars(estimator.predictor_.predict(x))
        np.testing.assert_equal(vars(again.predictor_.predict(x)), expected)
        np.testing.assert_array_equal(clone(again).fit(x, y).predict_proba(x), expected["probabilities"])


def test_mistakes_are_named():
    x, y, site = patients()
    with pytest.raises(feduq.FeduqError, match='Did you mean "rounds"'):
        FederatedClassifier(round=3)
    with pytest.raises(feduq.FeduqError, match="It learns y as it is given"):
        FederatedClassifier(target="y")
    with pytest.raises(feduq.FeduqError, match="240 rows, but workers has 9"):
        FederatedClassifier(**TINY).fit(x, y, workers=site[:9])
    with pytest.raises(feduq.FeduqError, match="ignores the case"):
        FederatedClassifier(**TINY).fit(x, np.resize(["a", "A", "b"], 240))


@pytest.mark.parametrize("positive", ["common", "rare"])
def test_positive_names_the_class_that_sensitivity_finds_and_the_labels_stay(positive):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    y = pd.Series(np.where(x[:, 0] + 2 * rng.normal(size=4000) > 1, "rare", "common"), name="kind")
    model = FederatedClassifier(sensitivity=0.9, positive=positive, **TINY).fit(x[:2000], y[:2000])
    assert (model.classes_.tolist(), unwrap(model.predictor_).record.target) == (["common", "rare"], "kind")
    adapted = feduq.calibrate(model.predictor_, (x[2000:3000], y[2000:3000]))
    for labels in (model.predict(x[3000:]), adapted.predict(x[3000:]).labels):
        assert np.mean(labels[y[3000:] == positive] == positive) > 0.87


def test_a_mistaken_setting_is_refused_with_the_remedy():
    x, y = blobs(60)
    with pytest.raises(feduq.FeduqError, match="Use seed"):
        FederatedClassifier(random_state=0)
    with pytest.raises(feduq.FeduqError, match="pass it to fit"):
        FederatedClassifier(workers=np.arange(60) % 2).fit(x, y)
    with pytest.raises(feduq.FeduqError, match="one label of y"):
        FederatedClassifier(positive="ill").fit(x, y)
    with pytest.raises(feduq.FeduqError, match="a regressor has none"):
        FederatedRegressor(positive=1).fit(x, y)

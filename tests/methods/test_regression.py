import io

import numpy as np
import pandas as pd
import pytest
from samples import TRAINING_METHODS
from scipy.stats import norm

import feduq


def noisy(rows, seed):
    """The noise is 2 on the left and 10 on the right."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, 1000 + 40 * x[:, 0] + np.where(x[:, 1] > 0, 10, 2) * rng.standard_normal(rows)


TRAIN, TEST = noisy(1500, 0), noisy(400, 1)


@pytest.fixture(scope="module")
def comparison():
    return feduq.compare("mlp", TRAIN, TEST, workers=4, rounds=12, hidden=32, members=2)


@pytest.mark.parametrize("method", TRAINING_METHODS)
def test_every_method_nears_the_noise_and_knows_where_it_is_larger(comparison, method):
    prediction = comparison._results.by_method[method].test
    assert np.sqrt(np.mean((prediction.mean - TEST[1]) ** 2)) < 1.2 * np.sqrt((4 + 100) / 2)
    assert prediction.std[TEST[0][:, 1] > 0.3].mean() > 1.3 * prediction.std[TEST[0][:, 1] < -0.3].mean()


def test_the_report_speaks_of_errors_and_not_of_accuracy(comparison, tmp_path):
    comparison.save(tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert "RMSE is" in page
    assert "accuracy %" not in page


def test_members_combine_as_a_mixture():
    predictor = feduq.fit("mlp", TRAIN, method="global-ensemble", rounds=1, calibration_share=0)
    means, stds = np.moveaxis(predictor.sample(TEST[0]), 2, 0)
    p, run = predictor.predict(TEST[0]), feduq.evaluate(predictor, TEST)
    np.testing.assert_allclose(p.std**2, (stds**2 + means**2).mean(0) - means.mean(0) ** 2, rtol=1e-6)
    np.testing.assert_allclose(p.scores["variance"], means.var(0))
    np.testing.assert_allclose(p.scores["entropy"], norm.entropy(p.mean, p.std))
    assert p.probabilities is None
    assert run["nll"] == pytest.approx(-norm.logpdf(TEST[1], p.mean, p.std).mean())
    assert feduq.evaluate(predictor.sample, TEST)["rmse"] == pytest.approx(run["rmse"])


def test_a_table_with_many_whole_targets_is_a_regression_from_end_to_end(cli, tmp_path):
    pd.DataFrame(TEST[0], columns=["a", "b"]).assign(price=TEST[1].round()).to_csv(tmp_path / "t.csv", index=False)
    assert "Regression of price" in cli("fit --train t.csv --target price --rounds 2 --out model")[2]
    table = pd.read_csv(io.StringIO(cli("predict model t.csv")[1]))
    assert {"prediction", "std", "lower", "upper"} <= set(table)
    np.testing.assert_allclose(table["prediction"], feduq.load("model").predict("t.csv").mean, rtol=5e-7)

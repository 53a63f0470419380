"""A task that is neither of the two built-in ones goes through every job."""

import json

import numpy as np
import pandas as pd
import pytest
from poisson_task import Poisson
from sklearn.metrics import mean_poisson_deviance

import feduq
from feduq.tasks.registry import TASKS

SETTINGS = {"target": "visits", "task": "poisson", "rounds": 15}


def visits(rows, seed, factor=1):
    """Return a table of counts, and their true rates."""
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(size=rows), rng.choice(["east", "west"], rows)
    rates = factor * np.exp(1.5 + 0.5 * age + 0.6 * (ward == "west"))
    return pd.DataFrame({"age": age, "ward": ward, "visits": rng.poisson(rates)}), rates


SITES, (TEST, RATES) = {name: visits(1500, seed)[0] for seed, name in enumerate("ab")}, visits(3000, 9)


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(TASKS, "poisson", Poisson)
        yield


@pytest.fixture(scope="module")
def model(registered):
    return feduq.fit("mlp", SITES, **SETTINGS)


def coverage(answers, frame):
    return np.mean((answers.lower <= frame["visits"]) & (frame["visits"] <= answers.upper))


def test_it_learns_the_rates_and_keeps_the_promised_coverage(model):
    answers = model.predict(TEST)
    assert np.median(np.abs(answers.mean / RATES - 1)) < 0.08
    assert coverage(answers, TEST) == pytest.approx(0.9, abs=0.04)
    assert set(answers.status) == {"ok", "unfamiliar"}


def test_a_site_with_twice_the_counts_can_calibrate_it(model):
    (own, _), (new, rates) = visits(1500, 3, factor=2), visits(3000, 4, factor=2)
    answers = feduq.calibrate(model, own).predict(new)
    assert coverage(model.predict(new), new) < 0.6
    assert coverage(answers, new) == pytest.approx(0.9, abs=0.04)
    assert answers.mean.mean() == pytest.approx(rates.mean(), rel=0.05)


def test_it_is_saved_with_its_card_and_answers_as_csv(model, cli, tmp_path):
    model.save(tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text(encoding="utf-8")
    assert "| Deviance |" in card
    assert "Its interval holds the true value" in card
    TEST.to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict model new.csv --out answers.csv")[0] == 0
    written, answers = pd.read_csv(tmp_path / "answers.csv"), model.predict(TEST)
    np.testing.assert_allclose(written[["prediction", "upper"]].T, [answers.mean, answers.upper], rtol=1e-5)


def test_its_figures_are_its_own(model):
    run, y = feduq.evaluate(model, TEST), TEST["visits"]
    assert run["deviance"] == pytest.approx(mean_poisson_deviance(y, model.predict(TEST).mean))
    assert run["baseline"]["deviance"] == pytest.approx(mean_poisson_deviance(y, np.full(len(y), y.mean())))
    assert not run.keys() & {"accuracy", "rmse", "classes"}


@pytest.mark.parametrize("job", ["compare", "validate"])
def test_its_report_speaks_of_its_own_figures(job, tmp_path):
    small = {name: frame[:400] for name, frame in SITES.items()}
    more = {"methods": ["global", "laplace"], "repeats": 1, "fgsm": 0.1} if job == "compare" else {}
    getattr(feduq, job)("linear", small, **SETTINGS, **more).save(tmp_path / job)
    page = (tmp_path / job / "report.html").read_text(encoding="utf-8")
    assert "beats always answering the mean: its deviance is" in page
    assert not any(word in page for word in ("RMSE", "ccuracy", "Reliability"))
    assert json.loads((tmp_path / job / "results.json").read_text())["config"]["task"] == "poisson"


@pytest.mark.usefixtures("torchlib_read_once")
def test_its_exported_file_gives_the_same_answers(model, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model.export(tmp_path / "model.onnx")
    inputs = {"age": TEST["age"].to_numpy(), "ward": TEST["ward"].to_numpy(object)}
    found, answers = (
        runtime.InferenceSession(tmp_path / "model.onnx").run(["mean", "upper"], inputs),
        model.predict(TEST),
    )
    np.testing.assert_allclose(found, [answers.mean, answers.upper], rtol=1e-4)


@pytest.mark.parametrize("setting", [{"method": "one-round"}, {"max_error": 0.1}, {"class_weight": "balanced"}])
def test_what_only_another_task_can_do_is_refused(setting):
    with pytest.raises(feduq.FeduqError, match=r"no solution for the task poisson|needs classes"):
        feduq.fit("linear", SITES, **SETTINGS, **setting)

"""The task survival: its arithmetic against other libraries, and its way through every job."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import follow_up
from sksurv.metrics import brier_score, concordance_index_censored, cumulative_dynamic_auc
from sksurv.nonparametric import kaplan_meier_estimator
from sksurv.util import Surv

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.federation.queries import add
from feduq.inference.predictor import unwrap
from feduq.tasks.concordance import c_index, exact_pairs, pair_sums
from feduq.tasks.survival import Survival

pytestmark = pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
SETTINGS = {"target": "days", "event": "died", "horizon": 300}
QUICK = SETTINGS | {"method": "global", "rounds": 3, "local_steps": 2}
TASK = Survival(horizon=2, cuts=(0, 1, 2, 5), log_rates=(-1, -2, 0.5))
TEST, TRUTH, RISK = follow_up(4000, 9)


@pytest.fixture(scope="module")
def model():
    """The third site has followed no row as far as the horizon."""
    sites = [follow_up(1500, 0)[0], follow_up(1500, 1)[0], follow_up(1500, 2, longest=150)[0]]
    return feduq.fit("linear", sites, **SETTINGS, rounds=25, local_steps=4)


def test_the_loss_is_the_likelihood_of_a_piecewise_constant_hazard():
    outputs = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0)) / 9
    y = np.array([0.5, -1.5, 2.5, 7.0])

    def slow(own):
        hazards = np.exp(TASK.log_rates + (own[:, :1] + 0.5 * own[:, 1:]).numpy())
        spent = np.array([[0.5, 0, 0], [1, 0.5, 0], [1, 1, 0.5], [1, 1, 3]])
        return (hazards * spent).sum(1) - np.log([hazards[0, 0], 1, hazards[2, 2], 1]), hazards

    (first, hazards), (second, _) = map(slow, outputs)
    gap = TASK.loss(outputs[0], TASK.encode(y)) - TASK.loss(outputs[1], TASK.encode(y))
    np.testing.assert_allclose(gap[:3], (first - second)[:3], atol=1e-5)
    assert TASK.loss(outputs[0], TASK.encode(y))[3] == TASK.loss(outputs[0], TASK.encode(-y))[3]  # beyond the last cut
    np.testing.assert_allclose(TASK.link(outputs[0])[:, 1:], np.exp(-(hazards * [1, 1, 3]).cumsum(1)), rtol=1e-5)


ROWS = st.lists(st.tuples(st.integers(1, 6), st.booleans(), st.integers(1, 5)), min_size=30, max_size=60)


@given(ROWS)
def test_pairs_are_counted_as_in_a_slow_loop(rows):
    pairs = [(a[2], b[2]) for a in rows for b in rows if a[1] and (a[0] < b[0] or (a[0] == b[0] and not b[1]))]
    expected = [sum((a > b) + (a == b) / 2 for a, b in pairs), len(pairs)]
    assert exact_pairs(*map(np.array, zip(*rows, strict=True))).tolist() == expected


@given(ROWS)
def test_the_weighted_share_of_events_is_that_of_kaplan_and_meier(rows):
    times, events, _ = map(np.array, zip(*[*rows, (9, False, 0)], strict=True))
    truth = TASK.truth(np.where(events, 1.0, -1.0) * times)
    ends, survival = kaplan_meier_estimator(events, times)
    risk = 1 - np.append(1, survival)[np.searchsorted(ends, 2, "right")]
    assert np.average(TASK.outcome(truth), weights=truth["weight"]) == pytest.approx(risk)
    assert truth["weight"].max() <= 5 + 1e-9


@pytest.mark.parametrize("unit", [1e-6, 1, 100])
def test_the_c_index_from_the_sums_of_five_sites_is_that_of_all_rows(unit):
    times, events = np.ceil(TEST["days"][:1000].to_numpy() / unit) * unit, TEST["died"][:1000].to_numpy(bool)
    total = None
    for rows in np.array_split(np.argsort(TEST["age"][:1000].to_numpy()), 5):
        own = pair_sums(times[rows] / 300, events[rows], RISK[rows])
        total = add(total, own) if total else own
    assert c_index(*total.values()) == pytest.approx(
        concordance_index_censored(events, times, RISK[:1000])[0], abs=5e-4
    )


def test_risks_and_sets_are_right_though_one_site_has_a_short_follow_up(model):
    answers = model.predict(TEST)
    assert model.classes == [False, True]
    assert answers.risk.mean() == pytest.approx(RISK.mean(), abs=0.02)
    assert np.abs(answers.risk - RISK).mean() < 0.04
    assert min(answers.sets[TRUTH, 1].mean(), answers.sets[~TRUTH, 0].mean()) > 0.88
    assert np.mean((answers.labels != TRUTH)[answers.status == "ok"]) < 0.13


def test_a_curve_falls_from_1_and_has_the_risk_at_the_horizon(model):
    answers = model.predict(TEST[:50])
    assert (answers.times[0], set(answers.survival[:, 0])) == (0, {1})
    assert (np.diff(answers.survival) < 0).all()
    np.testing.assert_allclose(1 - answers.survival[:, answers.times == 300][:, 0], answers.risk)
    assert model.predict(TEST[:0]).survival.shape == (0, len(answers.times))


def test_the_figures_are_those_of_scikit_survival(model):
    run, risk, y = feduq.evaluate(model, TEST), model.predict(TEST).risk, Surv.from_arrays(TEST["died"], TEST["days"])
    ends, survival = kaplan_meier_estimator(y["event"], y["time"])
    assert run["c_index"] == pytest.approx(concordance_index_censored(y["event"], y["time"], risk)[0])
    assert run["brier"] == pytest.approx(brier_score(y, y, 1 - risk, 300)[1][0], abs=1e-6)
    assert run["auroc"] == pytest.approx(cumulative_dynamic_auc(y, y, risk, 300)[1], abs=2e-4)
    assert run["calibration"]["observed"] == pytest.approx(1 - survival[ends <= 300][-1])
    assert run["coverage"] == pytest.approx(model.predict(TEST).sets[np.arange(4000), TRUTH * 1].mean(), abs=0.015)


def test_a_site_with_twice_the_hazard_can_calibrate_it_unless_its_follow_up_is_short(model):
    (own, *_), (new, truth, risk) = follow_up(2000, 3, factor=2), follow_up(4000, 4, factor=2)
    answers = feduq.calibrate(model, own).predict(new)
    assert answers.risk.mean() == pytest.approx(risk.mean(), abs=0.025)
    assert model.predict(new).risk.mean() < risk.mean() - 0.1
    assert min(answers.sets[truth, 1].mean(), answers.sets[~truth, 0].mean()) > 0.87
    with pytest.raises(FeduqError, match="horizon of 300 lies beyond the follow-up"):
        feduq.calibrate(model, follow_up(200, 5, longest=150)[0])


@pytest.mark.usefixtures("torchlib_read_once")
def test_it_is_saved_with_its_card_and_answers_as_csv_and_onnx(model, cli, tmp_path):
    model.save(tmp_path / "model")
    card = (tmp_path / "model/README.md").read_text(encoding="utf-8")
    assert "if censoring depends on the inputs" in card
    assert "| Brier score of the risk by the horizon |" in card
    events = sum(follow_up(1500, seed, longest)[0]["died"].sum() for seed, longest in enumerate([900, 900, 150]))
    assert f'"died" is 1, yes or true, as in {events:,} of 4,500 rows' in card
    assert '"True" means an event by 300' in card
    TEST[["age", "ward"]][:99].to_csv(tmp_path / "new.csv", index=False)
    assert cli("predict model new.csv --out answers.csv")[0] == cli("export model --out model.onnx")[0] == 0
    written, answers = pd.read_csv(tmp_path / "answers.csv"), model.predict(TEST[:99])
    np.testing.assert_allclose(written[["risk", "survival_300"]].T, [answers.risk, 1 - answers.risk], rtol=1e-5)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {"age": TEST["age"][:99].to_numpy(), "ward": TEST["ward"][:99].to_numpy(object)}
    np.testing.assert_allclose(session.run(["survival"], inputs)[0], answers.survival, atol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["survival_times"]) == answers.times.tolist()


@pytest.mark.parametrize("job", ["compare", "validate"])
def test_a_report_has_its_figures_by_site_and_subgroup(job, tmp_path):
    sites = {
        name: follow_up(300, seed, longest)[0]
        for seed, (name, longest) in enumerate({"a": 900, "b": 900, "c": 99}.items())
    }
    more = {"methods": ["global", "laplace", "swag", "mc-dropout", "local-ensemble"], "repeats": 1, "fgsm": 0.1}
    settings = QUICK | {"hidden": [8], "subgroups": ["ward"], "horizon": None} | (more if job == "compare" else {})
    getattr(feduq, job)("mlp", sites, **settings).save(tmp_path / job)
    page, results = (
        (tmp_path / job / "report.html").read_text(),
        json.loads((tmp_path / job / "results.json").read_text()),
    )
    assert all(words in page for words in ("Its C-index is", "Kaplan–Meier", "Decision curve", "ward east"))
    assert [own["worker"] for own in results["failures"]] == ["c"] * (job == "validate")
    assert all(run["c_index"] > 0.5 and run["subgroups"]["ward"]["west"]["c_index"] for run in results["runs"])


def test_every_form_of_the_target_gives_one_model(tmp_path):
    frame = follow_up(200, 0)[0]
    x, quick = frame[["age"]].to_numpy(), {"task": "survival", "horizon": 300, "method": "global", "rounds": 2}
    np.savez(tmp_path / "rows.npz", x=x, y=frame["days"], event=frame["died"])
    forms = [(x, frame[["days", "died"]].to_numpy()), (x, Surv.from_arrays(frame["died"], frame["days"]))]
    first, *others = (feduq.fit("linear", own, **quick).predict(x).risk for own in (*forms, tmp_path / "rows.npz"))
    np.testing.assert_allclose(others, [first, first])
    words = frame.assign(died=frame["died"].map({0: "alive", 1: "dead"}))
    plain, named = feduq.fit("linear", frame, **QUICK), feduq.fit("linear", words, **QUICK, positive="dead")
    pair = feduq.fit("linear", (frame[["age", "ward"]], frame[["days", "died"]]), **QUICK | {"target": None})
    np.testing.assert_allclose([own.predict(frame).risk for own in (named, pair)], [plain.predict(frame).risk] * 2)
    assert "died" not in unwrap(plain).schema.encoder.columns


def test_windows_of_a_log_get_a_risk_by_a_horizon_in_the_targets_unit(tmp_path):
    logs = [
        pd.DataFrame({"wear": np.linspace(0, 1, 40), "left": np.arange(40, 0, -1), "failed": n % 3 > 0, "unit": n})
        for n in range(12)
    ]
    settings = QUICK | {"target": "left", "event": "failed", "horizon": 9.5, "window": 4, "group": "unit", "width": 4}
    model = feduq.fit("auto", pd.concat(logs), **settings | {"rounds": 8, "workers": 2})
    risk = model.predict(logs[0][["wear", "unit"]]).risk
    assert risk[-1] > risk[5] + 0.2
    model.save(tmp_path / "model")
    np.testing.assert_allclose(feduq.load(tmp_path / "model").predict(logs[0][["wear", "unit"]]).risk, risk)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"days": -1}, {}, r'row 3, column "days": "-1.0" is negative'),
        ({"days": np.nan}, {}, r'row 3, column "days": .* is missing'),
        ({"died": np.nan}, {}, r'row 3, column "died": .* is missing'),
        ({"died": 2}, {}, "has more than two values: 0, 1 and 2|has more than two values: 0, 1, 2"),
        ({}, {"horizon": 5000}, "beyond the follow-up"),
        ({}, {"horizon": 0.001}, "fewer than 5 rows have had an event"),
        ({}, {"positive": "dead"}, "0 rows have an event"),
        ({}, {"epsilon": 1}, "Survival does not work with epsilon"),
        ({}, {"method": "one-round"}, "no solution for the task survival"),
        ({}, {"task": "regression"}, "event is for survival"),
        ({}, {"event": None, "task": "survival"}, 'no column "event"'),
    ],
)
def test_bad_input_gets_a_clear_error(change, settings, message):
    frame = follow_up(200, 0)[0]
    for name, value in change.items():
        frame.loc[3, name] = value
    with pytest.raises(FeduqError, match=message):
        feduq.fit("linear", frame, **QUICK | settings)


def test_an_event_that_is_coded_1_and_2_is_not_guessed():
    frame = follow_up(200, 0)[0]
    with pytest.raises(FeduqError, match="does not plainly say yes or no"):
        feduq.fit("linear", frame.assign(died=frame["died"] + 1), **QUICK)


def test_a_regression_on_censored_times_gets_a_hint():
    with pytest.warns(FeduqWarning, match='pass --event "died"'):
        feduq.fit("linear", follow_up(200, 0)[0], target="days", method="global", rounds=1)

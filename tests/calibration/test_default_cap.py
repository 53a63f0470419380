"""The confidence that ok needs without max_error, on answers whose true errors are known."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, ndtri

import feduq
from feduq.calibration.conformal import label_scores
from feduq.calibration.default_cap import confidence_counts, default_cap
from feduq.calibration.private_calibration import SCORE_BINS, PrivateSums, confidence_gaps, from_private_sums, noisy_cap
from feduq.calibration.promises import Promises
from feduq.calibration.scaling import Scaling
from feduq.calibration.statuses import Thresholds
from feduq.calibration.unit_weights import row_weights
from feduq.tasks.classification import Classification

QUICK = {"target": "y", "workers": 2, "rounds": 10}


def caps(odds, labels, wrong, classes=2, units=None):
    odds, labels, wrong = map(torch.as_tensor, (odds, labels, wrong))
    return default_cap(confidence_counts(odds, labels, wrong, row_weights(units, labels), classes), 0.1).numpy()


def answers(rows, spread=2.0, slope=1.0, seed=0):
    """Each answer's log-odds, its class, and whether it is wrong."""
    rng = np.random.default_rng(seed)
    z = rng.normal(0, spread, rows)
    return abs(z), (z > 0).astype(int), rng.random(rows) > expit(slope * abs(z))


def true_error(cap, spread=2.0, slope=1.0):
    odds = spread * ndtri(np.linspace(0.5, 1, 5000, endpoint=False))
    return expit(-slope * odds[odds >= cap]).mean()


def table(rows, strength, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 3))
    return pd.DataFrame(x, columns=list("abc")).assign(y=rng.random(rows) < expit(strength * x[:, 0]))


@pytest.mark.parametrize("slope", [1.0, 0.6])
def test_with_many_answers_those_above_the_cap_are_wrong_just_under_the_limit(slope):
    for cap in caps(*answers(50_000, slope=slope)):
        assert 0.09 < true_error(cap, slope=slope) < 0.102


def test_few_answers_get_a_margin_and_the_rows_of_few_groups_count_as_few():
    assert np.mean([true_error(caps(*answers(200, seed=seed))[0]) for seed in range(200)]) < 0.095
    assert (caps(*answers(20_000), units=np.arange(20_000) % 15) > caps(*answers(20_000)) + 0.1).all()


def test_a_weak_model_reaches_no_cap():
    assert np.isposinf(caps(*answers(600, spread=0.55))).all()


def test_nine_answers_show_nothing_and_ten_do():
    assert caps([8.0] * 9, [0] * 9, [False] * 9)[0] == math.inf
    assert caps([8.0] * 10, [0] * 10, [False] * 10)[0] == 0


def test_counted_errors_overrule_a_fit_that_another_class_has_set():
    labels = np.repeat([0, 1], [20_000, 100])
    wrong = np.concatenate([np.arange(20_000) % 50 == 0, np.arange(100) % 4 == 0])
    assert caps(np.full(20_100, 4.0), labels, wrong).tolist() == [0, math.inf]


def test_classes_with_few_answers_share_a_cap_but_borrow_none_from_a_common_class():
    odds, _, wrong = answers(750, spread=6)
    assert (caps(odds, np.arange(750) % 150, wrong, 150) < 0.5).all()
    assert caps(odds, (np.arange(750) < 4).astype(int), wrong)[1] == math.inf


def test_ok_needs_both_the_set_and_the_confidence():
    rule = Thresholds(Scaling(), torch.zeros(1, 2), torch.zeros(()), default_cap=torch.tensor([math.log(4), 0]))
    sets = torch.tensor([[True, False], [True, False], [True, True], [False, True]])
    p = torch.tensor([[0.81, 0.19], [0.79, 0.21], [0.99, 0.01], [0.4, 0.6]], dtype=torch.float64)
    assert rule.is_clear(sets, p, p.argmax(1)).tolist() == [True, False, False, True]


@pytest.mark.parametrize("groups", [1, 2])
def test_noisy_counts_of_the_scores_give_a_cap_on_the_safe_side(groups):
    odds, labels, wrong = answers(20_000)
    scores, truth = torch.from_numpy(np.where(wrong, odds, -odds)), torch.from_numpy(labels ^ wrong)
    encoded = SCORE_BINS.encode(scores, truth % groups, groups)
    noise = torch.randn(20, *encoded.shape, generator=torch.Generator().manual_seed(0)).double()
    errors = [true_error(float(noisy_cap(encoded + 10 * own, 10, 0.1)[0])) for own in noise]
    assert np.mean(errors) > 0.085
    assert max(errors) < 0.105
    assert all(noisy_cap(10 * own, 10, 0.1).isposinf().all() for own in noise)


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_with_many_classes_the_noisy_cap_is_neither_unsafe_nor_far_too_strict(temperature):
    rng = np.random.default_rng(0)
    logits = torch.from_numpy(rng.normal(0, 5, (10_000, 10)))
    y, p = (logits + torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(1), (logits * temperature).softmax(1)
    encoded = SCORE_BINS.encode(label_scores(p).gather(1, y[:, None])[:, 0], y, 10)
    sums = PrivateSums(encoded, encoded[:1], confidence_gaps(p, y))
    found = from_private_sums(sums, 1.0, Promises(0.9, True, 0.05), None, Classification(classes=tuple(range(10))))
    odds, said = (-label_scores(found.scaling.logits(p).softmax(1))).max(1)
    assert 0.06 < (said != y)[odds >= found.calibration.default_cap[said]].double().mean() < 0.105


def test_fit_says_why_a_weak_model_gives_no_ok_and_max_error_loosens_that():
    new = table(2000, 0.55, 9)
    with pytest.warns(feduq.FeduqWarning, match="answer will be ok: .* at most 10% of errors"):
        assert (feduq.fit("linear", table(1500, 0.55), **QUICK).predict(new).status == "ok").mean() < 0.01
    assert (feduq.fit("linear", table(1500, 0.55), max_error=0.48, **QUICK).predict(new).status == "ok").mean() > 0.3


def test_the_cap_holds_on_new_rows_after_saving_and_after_calibrate(tmp_path):
    feduq.fit("linear", table(3000, 1.5), **QUICK).save(tmp_path / "model")
    model = feduq.load(tmp_path / "model")
    for predictor, strength in ((model, 1.5), (feduq.calibrate(model, table(3000, 1.1, 1)), 1.1)):
        p = predictor.predict(new := table(20_000, strength, 9))
        assert 0.07 < (p.labels != new["y"])[p.status == "ok"].mean() < 0.115
    card = (tmp_path / "model" / "README.md").read_text().split("| Rows | Predicted | Observed |")[1]
    bands = [[float(cell.strip(" %")) for cell in line.split("|")[1:4]] for line in card.splitlines()[2:7]]
    assert sum(rows for rows, _, _ in bands) == 3000
    assert all(abs(predicted - observed) < 5 for _, predicted, observed in bands)


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize("seed", range(4))
def test_with_one_split_the_mean_risk_is_the_rate_of_all_rows(seed):
    frame = table(900, 1.0, seed)
    frame["y"] &= np.arange(900) % 5 == 0
    p = feduq.fit("linear", frame, method="global", seed=seed, **QUICK).predict(frame)
    assert p.probabilities[:, 1].mean() == pytest.approx(frame["y"].mean(), abs=0.015)

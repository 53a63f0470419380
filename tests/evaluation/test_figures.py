import json

import numpy as np
import pytest
from samples import blobs, net, sites
from sklearn.metrics import log_loss, precision_score, recall_score, roc_auc_score

import feduq

DATA, TEST = sites(60, 60, spread=2), blobs(90, seed=7, spread=2)


@pytest.fixture(scope="module")
def predictor():
    return feduq.fit(net, DATA, method="mc-dropout", rounds=5, calibration_share=0)


def test_figures_match_scikit_learn(predictor):
    (x, y), far = TEST, TEST[0][:30] / 10
    run, p = feduq.evaluate(predictor, TEST, ood={"far": far}), predictor.predict(x)
    assert run["accuracy"] == (p.labels == y).mean()
    assert run["nll"] == pytest.approx(log_loss(y, p.probabilities))
    assert run["errors"]["variance"]["auroc"] == pytest.approx(roc_auc_score(p.labels != y, p.scores["variance"]))
    both = np.concatenate([p.scores["entropy"], predictor.predict(far).scores["entropy"]])
    assert run["ood"]["far"]["entropy"]["auroc"] == pytest.approx(roc_auc_score(np.arange(120) >= 90, both))
    for name, reference in (("recall", recall_score), ("precision", precision_score)):
        assert [c[name] for c in run["classes"].values()] == pytest.approx(reference(y, p.labels, average=None))
    assert run["classes"]["1"]["auroc"] == pytest.approx(roc_auc_score(y == 1, p.probabilities[:, 1]))


def test_without_wrong_answers_the_error_auroc_is_null(predictor):
    run = feduq.evaluate(predictor, (TEST[0], predictor.predict(TEST[0]).labels))
    assert json.dumps(run["errors"]["entropy"]["auroc"]) == "null"


def test_a_class_that_the_test_rows_lack_shifts_nothing(predictor):
    x, y = TEST[0][TEST[1] != 0], TEST[1][TEST[1] != 0]
    run = feduq.evaluate(predictor, (x, y))
    assert run["nll"] == pytest.approx(log_loss(y, predictor.predict(x).probabilities, labels=[0, 1, 2]))
    assert run["classes"]["0"]["recall"] is None


def test_a_label_that_training_never_saw_counts_as_wrong(predictor):
    y = predictor.predict(TEST[0]).labels
    y[:9] = 7
    with pytest.warns(feduq.FeduqWarning, match="9 rows"):
        assert feduq.evaluate(predictor, (TEST[0], y))["accuracy"] == 0.9


def test_several_test_sets_are_judged_together_and_one_by_one(predictor):
    x, y = TEST
    run = feduq.evaluate(predictor, {"a": (x[:30], y[:30]), "b": (x[30:], y[30:])})
    assert run["nll"] == pytest.approx(feduq.evaluate(predictor, TEST)["nll"])
    assert run["tests"]["b"]["nll"] == pytest.approx(feduq.evaluate(predictor, (x[30:], y[30:]))["nll"])


def test_an_own_score_and_an_own_method_join_the_table(predictor):
    scores = {"doubt": lambda samples: 1 - samples.mean(0).max(1)}
    comparison = feduq.compare(
        net,
        DATA,
        TEST,
        methods="mc-dropout",
        rounds=5,
        calibration_share=0,
        scores=scores,
        others={"mine": predictor.sample},
    )
    built_in, mine = comparison.runs
    assert (mine["method"], mine["bytes_up"]) == ("mine", None)
    assert mine["errors"]["variance"] == pytest.approx(built_in["errors"]["variance"])
    doubt = 1 - predictor.sample(TEST[0]).mean(0).max(1)
    expected = roc_auc_score(predictor.predict(TEST[0]).labels != TEST[1], doubt)
    assert comparison.to_frame()["errors.doubt.auroc"].tolist() == pytest.approx([expected] * 2)
    assert feduq.evaluate(predictor.sample, TEST)["accuracy"] == mine["accuracy"]


@pytest.mark.parametrize(
    ("external", "message"),
    [(lambda x: np.full((len(x), 3), 1 / 3), r"p\[None\]"), (lambda x: x[None, :, :3], "softmax")],
)
def test_an_external_method_with_a_wrong_answer_is_refused(external, message):
    with pytest.raises(feduq.FeduqError, match=message):
        feduq.compare(net, DATA, TEST, others={"mine": external})


def test_each_repeat_is_the_run_of_the_next_seed():
    def figures(**settings):
        runs = feduq.compare(net, blobs(200), methods="global", rounds=2, **settings).runs
        return [(run["seed"], run["nll"]) for run in runs]

    assert figures(repeats=2, seed=3) == figures(seed=3) + figures(seed=4)


def test_held_back_rows_and_unfamiliar_classes_reach_no_worker():
    comparison = feduq.compare("mlp", blobs(400, classes=4), methods="global", rounds=1, workers=3, ood_classes=[3])
    results = comparison._results
    assert list(comparison.runs[0]["classes"]) == ["0", "1", "2"]
    assert (np.sum(list(results.class_counts.values())), len(results.sets)) == (240, 60)
    assert results.sets.ood["classes-3"].y.tolist() == [3] * 100

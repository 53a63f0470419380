import numpy as np
import pytest
from samples import blobs, images, net, sites
from scipy.stats import entropy
from torch import nn

import feduq
from feduq.models import posterior
from feduq.tasks.classification import Classification

X = blobs(25, seed=4)[0]


@pytest.fixture(scope="module")
def ensemble():
    return feduq.fit(net, sites(20, 30), method="global-ensemble", members=3, rounds=2)


def test_scores_follow_their_definitions(ensemble):
    samples, scores = ensemble.sample(X), ensemble.predict(X).scores
    total = entropy(samples.mean(0), axis=1)
    np.testing.assert_allclose(scores["entropy"], total)
    np.testing.assert_allclose(scores["mutual_information"], total - entropy(samples, axis=2).mean(0), atol=1e-12)
    np.testing.assert_allclose(scores["variance"], [max(np.var(samples[:, n, k]) for k in range(3)) for n in range(25)])


def test_two_members_that_flatly_disagree():
    scores = Classification(classes=(0, 1)).predict(np.array([[[1.0, 0.0]], [[0.0, 1.0]]])).scores
    assert scores == {"entropy": np.log(2), "variance": 0.25, "mutual_information": np.log(2)}


def test_one_prediction_has_no_disagreement_scores():
    scores = feduq.fit(net, sites(20), rounds=1, method="global").predict(X).scores
    assert not {"variance", "mutual_information"} & scores.keys()


def test_saturated_probabilities_do_not_tie():
    predictor = feduq.fit("linear", sites(60), rounds=20, calibration_share=0)
    far = np.float32([[scale, 0, 0, 0] for scale in (40, 50, 60)])
    assert (np.diff(predictor.predict(far).scores["entropy"]) < 0).all()


def test_chunks_change_nothing(ensemble, monkeypatch):
    whole = ensemble.predict(X)
    monkeypatch.setattr(posterior, "_VALUES", 300)
    assert ensemble._model.sampler.rows_at_once < 10
    np.testing.assert_allclose(ensemble.predict(X).probabilities, whole.probabilities, atol=1e-6)


def test_a_model_that_squeezes_answers_for_one_row():
    class Squeezing(nn.Linear):
        def forward(self, x):
            return super().forward(x).squeeze()

    assert feduq.fit(lambda: Squeezing(4, 3), sites(33), rounds=1).predict(X[:1]).probabilities.shape == (1, 3)


def test_no_rows_give_empty_answers(ensemble):
    assert ensemble.predict(X[:0]).probabilities.shape == (0, 3)


@pytest.mark.parametrize("wrong", [lambda x: x / 255, lambda x: x[:, :4], lambda x: x[0]])
def test_input_of_another_kind_or_shape_is_refused(wrong):
    x, y = images(20)
    with pytest.raises(feduq.FeduqError, match="the model is for uint8 images of 8×8×1"):
        feduq.fit("cnn", [(x, y)], rounds=1).predict(wrong(x))

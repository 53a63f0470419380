import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from samples import PLAIN_SGD, assert_same_weights, blobs, fixed, net, sites
from scipy.stats import trim_mean

import feduq
from feduq import FeduqError
from feduq.federation.aggregators import AGGREGATORS
from feduq.federation.protocol import Assignment, TrainReply
from feduq.federation.round_average import Averaging, RoundAverage
from feduq.models.weight_layout import State

ONE_STEP = PLAIN_SGD | {"rounds": 1, "local_steps": 1, "lr": 0.1}


@given(st.integers(1, 13), st.integers(0, 99), st.sampled_from(["median", "trimmed-mean"]))
def test_the_robust_aggregators_are_numpys_and_scipys(workers, seed, aggregator):
    values, none = np.random.default_rng(seed).standard_normal((workers, 5), "f"), torch.zeros(1, 0, dtype=torch.int64)
    weights = {str(worker): 1.0 + worker for worker in range(workers)}
    average = RoundAverage({0: State(torch.ones(5), none[0])}, Averaging(weights, 5, AGGREGATORS[aggregator]))
    for worker, row in enumerate(torch.from_numpy(values)):
        average.add(TrainReply((Assignment(str(worker), 0, 0),), torch.zeros(1), State(row[None] - 1, none)))
    expected = np.median(values, 0) if aggregator == "median" or workers < 4 else trim_mean(values, 0.25)
    np.testing.assert_allclose(average.member(0).floats, expected, atol=1e-6)


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_an_attacker_on_the_weights_reverses_its_update_and_multiplies_it_by_ten(engine):
    make, data = fixed(lambda: net(0)), [blobs(12)] * 2
    honest, start = feduq.fit(make, data, **ONE_STEP).state_dicts()[0], make().state_dict()
    poisoned = feduq.fit(make, data, poisoned_workers=1, poison="weights", engine=engine, **ONE_STEP)
    assert_same_weights(poisoned.state_dicts()[0], {k: w + (1 - 10) / 2 * (honest[k] - w) for k, w in start.items()})


def test_an_attacker_on_the_labels_trains_on_the_next_class_and_leaves_the_callers_alone():
    make, (x, y) = fixed(lambda: net(0)), blobs(12)
    poisoned = feduq.fit(make, [(x, y)] * 2, poisoned_workers=1, **ONE_STEP)
    assert_same_weights(
        poisoned.state_dicts()[0], feduq.fit(make, [(x, y), (x, (y + 1) % 3)], **ONE_STEP).state_dicts()[0]
    )
    assert y.tolist() == blobs(12)[1].tolist()


@pytest.mark.filterwarnings("ignore::feduq.FeduqWarning")
@pytest.mark.parametrize("aggregator", ["median", "trimmed-mean"])
def test_a_robust_aggregator_withstands_attackers_and_the_report_names_them(aggregator, tmp_path):
    settings = {"poisoned_workers": 2, "poison": "weights", "aggregator": aggregator, "rounds": 10}
    comparison = feduq.compare(net, sites(*[90] * 10), blobs(300, seed=99), methods=["global", "swag"], **settings)
    comparison.save(tmp_path / "out")
    for run in comparison.runs:
        assert run["accuracy"] > 0.9
        assert list(run["standing_out"]) == run["poisoned"]
    assert f"The updates of {', '.join(run['poisoned'])} stand out" in (tmp_path / "out/report.html").read_text()


def test_the_mean_diverges_and_the_error_names_the_attackers():
    with pytest.raises(FeduqError, match=r"updates of worker-\d, worker-\d stand out.*aggregator median"):
        feduq.fit(net, sites(*[90] * 10), poisoned_workers=2, poison="weights", rounds=60)


def test_a_lie_about_the_loss_does_not_stop_the_median():
    assert (
        Averaging(dict.fromkeys("abc", 1.0), 0, AGGREGATORS["median"]).loss([("a", 1e9), ("b", 0.5), ("c", 0.7)]) == 0.7
    )


def test_a_small_workers_larger_noise_does_not_stand_out():
    assert "standing_out" not in feduq.evaluate(
        feduq.fit("mlp", sites(300, 300, 300, 60), epsilon=3, rounds=3), blobs(9)
    )


def test_honest_workers_do_not_stand_out():
    assert "standing_out" not in feduq.evaluate(feduq.fit(net, sites(*[90] * 10), rounds=10), blobs(30))


def test_some_worker_stays_honest():
    with pytest.raises(FeduqError, match="leaves none of the 2 workers honest"):
        feduq.fit(net, sites(20, 20), poisoned_workers=2)

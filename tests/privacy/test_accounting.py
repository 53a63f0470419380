"""The reported ε, against arithmetic and against Google's dp-accounting."""

from collections import Counter
from dataclasses import asdict

import pytest
from samples import blobs, net, reference_epsilon, sites

import feduq
from feduq import FeduqError, FeduqWarning
from feduq.federation.protocol import Noise
from feduq.methods.registry import METHODS
from feduq.privacy.accounting import least_noise, spent
from feduq.worker.local_workers import LocalWorkers

QUICK = {"epsilon": 4, "rounds": 3, "local_steps": 2, "batch_size": 10, "swag_steps": 3, "swag_rounds": 2, "members": 2}


@pytest.fixture
def taken(monkeypatch):
    """The steps that each worker really takes, by their noise. A request is killed when `stop` says so."""
    steps, train = Counter(), LocalWorkers.train

    def counting(self, request):
        replies = list(train(self, request))
        for assignment in () if request.fetch else request.assignments:
            steps[assignment.worker, request.plan.noise.rate, request.plan.noise.multiplier] += request.plan.steps
        if counting.stop(request):
            raise KeyboardInterrupt
        return iter(replies)

    counting.stop, counting.steps = lambda request: False, steps
    monkeypatch.setattr(LocalWorkers, "train", counting)
    return counting


def truly_spent(steps):
    histories = {}
    for (worker, *kind), count in steps.items():
        histories.setdefault(worker, []).append(Noise(*kind, count))
    return max(reference_epsilon(map(asdict, history)) for history in set(map(tuple, histories.values())))


def test_one_gaussian_release():
    assert 4.377 <= spent([Noise(1.0, 1.0, 1)], 1e-5) < 4.4


@pytest.mark.parametrize(
    "history",
    [[Noise(0.1, 1.1, 100)], [Noise(0.01, 0.8, 3000)], [Noise(1.0, 90, 50)], [Noise(0.2, 2, 40), Noise(0.05, 1, 7)]],
)
def test_epsilon_is_a_close_upper_bound(history):
    reference = reference_epsilon(map(asdict, history))
    assert 0.999 * reference <= spent(history, 1e-5) <= 1.02 * reference


@pytest.mark.parametrize(("epsilon", "delta"), [(0.05, 1e-5), (1, 1e-11), (300, 1e-3)])
def test_the_noise_spends_nearly_all_of_any_budget(epsilon, delta):
    assert 0.98 * epsilon < spent([least_noise((), Noise(0.1, 1.0, 50), epsilon, delta)], delta) <= epsilon


@pytest.mark.parametrize(
    "settings",
    [
        *({"method": name} for name in METHODS if name not in ("laplace", "one-round", "cross-ensemble")),
        {"method": "global-ensemble", "participation": 0.5},
        {"sync_threshold": 1.0},
        {"local_steps": None, "local_epochs": 1},
    ],
)
@pytest.mark.usefixtures("quick_accounting")
def test_every_step_of_a_method_is_charged_to_one_budget(taken, settings):
    run = feduq.evaluate(feduq.fit(net, sites(40, 50, 60), **QUICK | settings), blobs(20))
    assert 0.98 * 4 < run["epsilon"] <= 4
    assert run["epsilon"] == pytest.approx(truly_spent(taken.steps), rel=0.01)


def test_a_comparison_gives_each_method_the_full_budget_and_states_their_total(taken, tmp_path):
    methods = ["global", "mc-dropout", "swag", "global-ensemble"]
    comparison = feduq.compare(net, sites(40, 50, 60), blobs(20), methods=methods, repeats=2, **QUICK)
    assert all(0.98 * 4 < run["epsilon"] <= 4 for run in comparison.runs)
    assert [run["noise"][0]["steps"] for run in comparison.runs] == [6, 6, 9, 12] * 2
    (total,) = {run["epsilon_total"] for run in comparison.runs}
    releases = [noise for run in comparison.runs for noise in run["held_out_noise"]]
    steps = [
        asdict(Noise(*kind, count)) for (worker, *kind), count in taken.steps.items() if worker == min(taken.steps)[0]
    ]
    assert total == pytest.approx(reference_epsilon(steps + releases), rel=0.01)  # each repeat has a split of its own
    comparison.save(tmp_path / "out")
    assert f"all of them spends ε = {total:.3g}" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("lost", [1, 7])
@pytest.mark.usefixtures("quick_accounting")
def test_a_round_that_is_repeated_after_a_resume_is_charged_twice(taken, tmp_path, lost):
    settings = QUICK | {"rounds": 8, "resume": tmp_path / "checkpoints"}
    taken.stop = lambda request: request.round == lost
    with pytest.raises(KeyboardInterrupt):
        feduq.fit(net, sites(40, 60), **settings)
    taken.stop = lambda request: False
    with pytest.warns(FeduqWarning, match="Lost rounds stay charged"):
        run = feduq.evaluate(feduq.fit(net, sites(40, 60), **settings), blobs(20))
    assert sum(noise["steps"] for noise in run["noise"]) == 18
    assert truly_spent(taken.steps) <= run["epsilon"] <= 4
    next(tmp_path.glob("checkpoints/*budget*")).unlink()
    with pytest.raises(FeduqError, match="record of its budget is gone"):
        feduq.fit(net, sites(40, 60), **settings)

"""`feduq.Method`, held to the built-in methods that its parts can rebuild."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from samples import assert_same_weights, blobs, net, normed, sites

import feduq
from feduq import FeduqError, Method
from feduq.inference.predictor import unwrap
from feduq.jobs.privacy_budgets import Budgets
from feduq.worker.local_workers import LocalWorkers

DATA, TEST = sites(60, 90, 70, 50, spread=2), blobs(60, seed=8, spread=2)
X = TEST[0]


def figures(comparison):
    return comparison.to_frame().drop(columns=["method", "train_seconds"]).astype(float)


def everyone(participants):
    for _ in range(participants.rounds):
        yield [(worker, member) for worker in participants.workers for member in range(participants.members)]


@pytest.mark.parametrize(
    ("base", "changes"),
    [
        ("global", {"proximal": 0.5}),
        ("swag", {"optimizer": "adamw", "local_steps": 2, "samples": 3}),
        ("global-ensemble", {"members": 2, "server_optimizer": "adam", "hidden": 5}),
    ],
)
def test_a_built_in_with_other_settings_gives_the_runs_of_a_job_with_those_settings(base, changes, tmp_path):
    job = {"rounds": 3, "local_epochs": 1, "repeats": 2, "workers": 3}
    both = feduq.compare("mlp", blobs(300), methods=[Method("changed", base, **changes), base], **job)
    assert [run["method"] for run in both.runs] == ["changed", base] * 2
    assert both.runs[0]["definition"]["base"] == base
    for place, settings in enumerate([job | {"local_epochs": None if "local_steps" in changes else 1} | changes, job]):
        expected = figures(feduq.compare("mlp", blobs(300), methods=base, **settings))
        assert figures(both)[place::2].reset_index(drop=True).equals(expected)
    both.save(tmp_path / "out")
    assert {run.name for run in both._results.training} >= {"changed"}


def test_a_schedule_of_everyone_for_each_member_is_the_global_ensemble():
    comparison = feduq.compare(
        net, DATA, TEST, methods=["global-ensemble", Method("mine", schedule=everyone)], rounds=3
    )
    np.testing.assert_allclose(*figures(comparison).to_numpy(float), rtol=1e-4)


def test_a_schedule_may_send_a_result_to_another_member_and_leave_members_out():
    relay = Method("relay", schedule=lambda p: [[(p.workers[0], 0, 1)], [(p.workers[1], 1, 1)]], members=3)
    settings = {"rounds": 2, "lr": 0.1, "lr_schedule": "constant", "batch_size": 99, "calibration_share": 0}
    make = partial(net, 0)
    (got,) = feduq.fit(make, DATA[:2], method=relay, **settings).state_dicts()
    first = feduq.fit(make, DATA[:1], **settings | {"rounds": 1})
    second = feduq.fit(make, DATA[1:2], start_from=first, **settings | {"rounds": 1})
    assert_same_weights(got, second.state_dicts()[0])


def test_participation_takes_its_share_of_a_schedule():
    runs = [
        feduq.evaluate(
            feduq.fit(net, DATA, method=Method("mine", schedule=everyone), rounds=2, participation=share), TEST
        )
        for share in (1, 0.5)
    ]
    assert runs[0]["bytes_up"] == 2 * runs[1]["bytes_up"]


def test_a_loss_is_the_methods_alone():
    def hinge(outputs, y):
        return F.multi_margin_loss(outputs, y, reduction="none")

    both = feduq.compare(net, DATA, TEST, methods=["global", Method("hinge", loss=hinge)], rounds=2)
    for run, more in zip(both.runs, ({}, {"loss": hinge}), strict=True):
        assert run["nll"] == feduq.evaluate(feduq.fit(net, DATA, rounds=2, method="global", **more), TEST)["nll"]


def squared(outputs):
    return F.normalize(outputs.square() + 0.1, p=1, dim=1)


def test_a_link_gives_the_probabilities_and_calibration_and_the_attack_follow_it(tmp_path):
    method = Method(
        "squares", "global-ensemble", link=squared, loss=lambda o, y: F.nll_loss(squared(o).log(), y, reduction="none")
    )
    predictor, module = feduq.fit(net, sites(900, 900, spread=2), method=method, rounds=2), net().eval()
    module.load_state_dict(predictor.state_dicts()[1])
    np.testing.assert_allclose(predictor.sample(X)[1], squared(module(torch.tensor(X))).detach(), atol=1e-5)
    run = feduq.evaluate(predictor, blobs(3000, seed=9, spread=2), fgsm=0.5)
    assert run["coverage"] == pytest.approx(0.9, abs=0.04)
    assert run["fgsm_accuracy"] < run["accuracy"] - 0.1
    predictor.save(tmp_path / "model")
    with pytest.raises(FeduqError, match="link is your own code"):
        feduq.load(tmp_path / "model", net)
    np.testing.assert_equal(
        vars(feduq.load(tmp_path / "model", net, method=method).predict(X)), vars(predictor.predict(X))
    )
    assert (
        feduq.fit(net, sites(900, 900, spread=2), method=method, start_from=tmp_path / "model", rounds=0).method
        == "squares"
    )


def test_a_link_in_regression_gives_the_standardised_mean_and_spread():
    x = blobs(200)[0]
    method = Method("unit", link=lambda outputs: torch.stack([outputs[:, 0], torch.full_like(outputs[:, 0], 0.5)], 1))
    own, plain = (
        feduq.fit("linear", [(x, 3 * x[:, 0])], method=m, rounds=2, calibration_share=0).predict(x)
        for m in (method, "global")
    )
    np.testing.assert_allclose(own.mean, plain.mean)
    np.testing.assert_allclose(own.std, 0.5 * np.std(3 * x[:, 0]), rtol=1e-5)


def test_a_posterior_predicts_with_its_draws_and_shares_the_training_of_global(monkeypatch, tmp_path):
    def scaled(members):
        draws = members.weights.repeat(members.samples, 1)
        for name in ("3.weight", "3.bias"):
            draws[:, members.layers[name]] *= torch.arange(members.samples)[:, None]
        return draws

    method = Method("scaled", posterior=scaled)
    predictor, plain = (feduq.fit(net, DATA, method=m, rounds=2, samples=3) for m in (method, "global"))
    p = plain.sample(X)[0]
    np.testing.assert_allclose(
        predictor.sample(X), [np.full_like(p, 1 / 3), p, p**2 / (p**2).sum(1, keepdims=True)], atol=1e-5
    )
    predictor.save(tmp_path / "model")
    assert (feduq.load(tmp_path / "model", net).sample(X) == predictor.sample(X)).all()
    rounds, train = [], LocalWorkers.train
    monkeypatch.setattr(LocalWorkers, "train", lambda self, request: rounds.append(request.run) or train(self, request))
    feduq.compare(net, DATA, TEST, methods=[method, "global"], rounds=2)
    assert rounds == ["global"] * 2


def test_a_posterior_that_trains_on_is_the_mean_of_swag_rounds_and_pays_for_it():
    swa = Method("swa", posterior=lambda members: members.train(3).mean(0, keepdim=True))
    own, built_in = (feduq.fit(net, DATA, method=method, rounds=2, swag_rounds=3) for method in (swa, "swag-rounds"))
    assert_same_weights(own.state_dicts()[0], built_in.state_dicts()[0])
    assert feduq.evaluate(own, TEST)["bytes_up"] == feduq.evaluate(built_in, TEST)["bytes_up"]


def noisy(members):
    return members.train(2)[-1] + 0.1 * torch.randn(members.samples, members.weights.shape[1])


def test_a_posteriors_noise_follows_the_seed_and_batch_norm_is_refreshed():
    first, again, other = (
        feduq.fit(normed, DATA, method=Method("noisy", posterior=noisy), rounds=1, seed=s) for s in (1, 1, 2)
    )
    assert (first.sample(X) == again.sample(X)).all()
    model = unwrap(first)
    assert not model.posterior.draws.floats.allclose(unwrap(other).posterior.draws.floats)
    assert model.network.layout.views(model.posterior.draws)["1.running_mean"].std(0).min() > 0


@pytest.mark.usefixtures("quick_accounting")
def test_every_step_of_a_users_method_is_charged_to_its_own_budget():
    methods = ["global", Method("noisy", schedule=everyone, posterior=noisy, members=2), Method("longer", rounds=5)]
    runs = feduq.compare(net, DATA, TEST, methods=methods, epsilon=4, rounds=3, local_steps=2).runs
    assert [run["noise"][0]["steps"] for run in runs] == [6, 2 * 6 + 4, 10]
    assert all(3.9 < run["epsilon"] <= 4 < run["epsilon_total"] for run in runs)


def test_a_checkpoint_serves_a_method_only_while_it_is_the_same(tmp_path, monkeypatch):
    def compare(proximal, **more):
        methods = ["global", Method("a/b: <c>", proximal=proximal, posterior=noisy)]
        return figures(feduq.compare(net, DATA, TEST, methods=methods, rounds=2, **more))

    first, other = compare(1, resume=tmp_path), compare(2)
    assert compare(2, resume=tmp_path).equals(other)
    assert not other.equals(first)
    monkeypatch.delattr(LocalWorkers, "train")
    assert compare(1, resume=tmp_path).equals(first)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Method("swag", proximal=1), "is built in"),
        (lambda: Method("two\nlines"), "a line of up to"),
        (lambda: Method("a", "swog"), 'Did you mean "swag"'),
        (lambda: Method("a", proximl=1), 'Did you mean "proximal"'),
        (lambda: Method("a", lr=-1), "above 0"),
        (lambda: Method("a", lr=lambda: 1), "above 0"),
        (lambda: Method("a", workers=3), "same for all methods"),
        (lambda: Method("a", link="softmax"), "must be a function"),
        (lambda: Method("a", link=torch.exp), "sum of 1"),
        (lambda: Method("a", link=lambda outputs: outputs[:, 0]), "outputs' shape"),
        (lambda: Method("a", "laplace", link=squared), "that of the built-in link"),
        (lambda: Method("a", schedule=lambda p: [[("nobody", 0)]]), "not among participants.workers"),
        (lambda: Method("a", schedule=lambda p: [[(p.workers[0], 9)]]), "from 0 to 3"),
        (lambda: Method("a", schedule=lambda p: [[(p.workers[0], 0)] * 2]), "same member twice"),
        (lambda: Method("a", schedule=lambda p: [p.workers]), r"lists of \(worker, member\)"),
        (lambda: Method("a", schedule=lambda p: [[]]), "is empty"),
        (lambda: Method("a", schedule=lambda p: []), "ends after 0 of 1"),
        (lambda: Method("a", schedule=everyone, sync_threshold=1), "sync_threshold"),
        (lambda: Method("a", posterior=lambda members: members.weights[0]), r"weights \[S, 67\], not \[67\]"),
        (lambda: Method("a", posterior=lambda members: members.weights / 0), "NaN or infinite"),
        (lambda: Method("a", posterior=lambda members: members.nothing), "posterior failed.*AttributeError"),
        (lambda: Method("a", "swag", schedule=everyone), "only member 0"),
        (lambda: Method("a", members=3), "trains one member"),
        (lambda: everyone, "or a feduq.Method"),
    ],
)
def test_a_mistake_in_a_method_is_named(make, message):
    with pytest.raises(FeduqError, match=message):
        feduq.fit(net, DATA, method=make(), rounds=1)


def test_two_methods_of_one_name_and_real_sites_are_refused():
    with pytest.raises(FeduqError, match='Two methods are named "a"'):
        feduq.compare(net, DATA, methods=[Method("a"), Method("a", lr=1)])
    with pytest.raises(FeduqError, match="only in a simulation"):
        feduq.fit(net, federation="fed", method=Method("a"))


def first_worker(participants):
    return [[(participants.workers[0], 0)]] * participants.rounds


@pytest.mark.parametrize("base", ["swag", "swag-rounds"])
def test_a_scheduled_method_does_not_take_the_further_rounds_of_its_base(base):
    method = Method("mine", base, schedule=first_worker)
    both, alone = (feduq.compare(net, DATA, TEST, methods=m, rounds=2).runs for m in ([base, method], [method]))
    assert both[1]["nll"] == alone[0]["nll"] != both[0]["nll"]


def test_a_checkpoint_does_not_serve_a_method_with_another_base(tmp_path):
    def nll(base, **more):
        return feduq.compare(net, DATA, TEST, methods=[Method("mine", base)], rounds=3, **more).runs[0]["nll"]

    fixed = nll("coordinators-fixed", resume=tmp_path)
    assert nll("rotating-ensemble", resume=tmp_path) == nll("rotating-ensemble") != fixed


def test_a_resumed_job_says_that_it_cannot_check_the_users_code(tmp_path):
    methods = [Method("mine", schedule=first_worker)]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "A checkpoint cannot tell")
        feduq.compare(net, DATA, TEST, methods=methods, rounds=1, resume=tmp_path)
    with pytest.warns(feduq.FeduqWarning, match="whether your schedule changed"):
        feduq.compare(net, DATA, TEST, methods=methods, rounds=1, resume=tmp_path)


def test_a_posterior_is_refused_for_members_with_different_frozen_weights():
    def make():
        return torch.nn.Sequential(torch.nn.Linear(X.shape[1], 4).requires_grad_(False), torch.nn.Linear(4, 3))

    with pytest.raises(FeduqError, match="different frozen weights"):
        feduq.fit(make, DATA, method=Method("a", "global-ensemble", posterior=lambda m: m.weights), rounds=1)


def test_a_link_is_never_dropped_or_swapped_in_silence(tmp_path):
    predictor = feduq.fit(net, DATA, method=Method("squares", link=squared), rounds=1)
    predictor.save(tmp_path / "model")
    with pytest.raises(FeduqError, match="link is not the one"):
        feduq.load(tmp_path / "model", net, method=Method("squares", link=lambda outputs: outputs.softmax(1)))
    with pytest.raises(FeduqError, match="a site never runs code"):
        feduq.evaluate(predictor, federation=tmp_path)
    with pytest.warns(feduq.FeduqWarning, match='the link of "squares"'):
        feduq.fit(net, DATA, start_from=predictor, rounds=0)


@pytest.mark.usefixtures("rough_accounting")
def test_a_schedule_that_asks_for_more_than_in_the_dry_run_loses_only_its_own_run():
    calls = []

    def growing(participants):
        calls.append(None)
        return [[(participants.workers[0], member) for member in range(len(calls))]] * participants.rounds

    result = feduq.compare(net, DATA, TEST, methods=["global", Method("a", schedule=growing)], epsilon=4, rounds=2)
    assert [run["method"] for run in result.runs] == ["global"]
    assert "not spread over" in result.failures[0]["error"]


@pytest.mark.usefixtures("rough_accounting")
def test_on_round_is_counted_in_a_budget_that_the_methods_share(monkeypatch):
    monkeypatch.setattr(Budgets, "_account", lambda self, method: "all methods")
    job = {"methods": ["global", "global-ensemble"], "members": 2, "epsilon": 4, "rounds": 2, "local_steps": 1}
    runs = feduq.compare(net, DATA, TEST, on_round=lambda info: None, **job).runs
    assert runs[1]["noise"][0]["steps"] == 3 * 2


def test_a_budget_that_covers_nothing_is_a_clear_error_for_every_method(monkeypatch):
    monkeypatch.setattr("feduq.privacy.budget.least_noise", lambda *_: None)
    with pytest.raises(FeduqError, match="does not cover"):
        feduq.compare(net, DATA, TEST, methods=["global", "mc-dropout"], epsilon=4, rounds=1, calibration_share=0)


def test_the_report_and_the_errors_speak_of_the_users_methods(tmp_path):
    second = Method("second", schedule=lambda p: [[(worker, 1) for worker in p.workers]] * p.rounds)
    methods = ["global", Method("prox", proximal=0.5), Method("wild", lr=1e9), second]
    job = {"rounds": 3, "calibration_share": 0}  # a calibration would move the labels away from the curve's
    result = feduq.compare(net, DATA, TEST, methods=methods, **job, on_round=lambda i: i.method == "prox")
    assert "of wild:" in result.failures[0]["error"]
    result.save(tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "prox is global with proximal = 0.5. prox was stopped early, after 1 of 3 rounds. second is" in page
    assert "global was stopped" not in page
    (results,) = vars(result).values()
    assert {run.name: run.curve for run in results.training}["second"][3] == result.runs[-1]["accuracy"]

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from samples import TRAINING_METHODS, blobs, images, net, normed, patients, sites
from torch import nn

import feduq
from feduq.checkpoints import runs as run_checkpoints
from feduq.checkpoints.folder import Checkpoints
from feduq.inference.trained_model import TrainedModel
from feduq.planning import defaults, encoding, holdout
from feduq.preprocessing.schema_inference import Encoding
from feduq.worker.local_workers import LocalWorkers

DATA, X = sites(40, 70, 55), blobs(9, seed=5)[0]
SETTINGS = {"rounds": 4, "members": 2, "swag_rounds": 3, "keep_momentum": True, "local_steps": 3, "participation": 0.7}
SETTINGS |= {"warmup": 3}


class Rounds:
    """Counts the rounds that are trained, and stops the run at one of them."""

    def __init__(self, monkeypatch):
        self.count, self.stop, train = 0, None, LocalWorkers.train

        def counted(*call):
            if self.count == self.stop:
                self.stop = None
                raise KeyboardInterrupt
            self.count += 1
            return train(*call)

        monkeypatch.setattr(LocalWorkers, "train", counted)
        monkeypatch.setattr(run_checkpoints, "_INTERVAL", 0)
        monkeypatch.setattr(run_checkpoints, "_PATIENCE", 0)

    def unbroken_and_resumed(self, call, folder, before_the_end):
        unbroken, whole = call(), self.count
        self.stop = 2 * whole - before_the_end
        with pytest.raises(KeyboardInterrupt):
            call(resume=folder)
        resumed = call(resume=folder)
        assert self.count == 2 * whole
        return unbroken, resumed


@pytest.fixture
def rounds(monkeypatch):
    return Rounds(monkeypatch)


@pytest.mark.parametrize("method", TRAINING_METHODS)
@pytest.mark.parametrize("more", [{"engine": "loop"}, {"engine": "batched", "optimizer": "adamw"}])
def test_a_stopped_fit_ends_bit_for_bit_as_an_unbroken_one_and_redoes_no_round(tmp_path, rounds, method, more):
    def fit(**resume):
        return feduq.fit(normed, DATA, method=method, **SETTINGS, **more, **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(fit, tmp_path / "c", 2)
    assert (resumed.sample(X) == unbroken.sample(X)).all()
    assert resumed._model.record.cost.bytes_up == unbroken._model.record.cost.bytes_up


@pytest.mark.parametrize("name", ["momentum", "adam"])
@pytest.mark.parametrize("method", ["global-ensemble", "swag-rounds"])
def test_a_server_optimiser_resumes_to_the_same_weights(tmp_path, rounds, name, method):
    def fit(**resume):
        return feduq.fit(normed, DATA, method=method, server_optimizer=name, **SETTINGS, **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(fit, tmp_path / "c", 2)
    torch.testing.assert_close(unbroken.state_dicts(), resumed.state_dicts(), rtol=0, atol=0)


def test_a_stopped_comparison_gives_the_same_runs_and_judges_no_method_twice(tmp_path, rounds, monkeypatch):
    def compare(**resume):
        methods = "global,global-ensemble,local-ensemble,swag"
        return feduq.compare(net, DATA, ood=X, methods=methods, repeats=2, **SETTINGS, **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(compare, tmp_path / "c", 3)
    assert resumed.to_frame().drop(columns="train_seconds").equals(unbroken.to_frame().drop(columns="train_seconds"))
    np.testing.assert_equal(*(vars(c._results.by_method["swag"].test) for c in (unbroken, resumed)))
    np.testing.assert_equal(*([run.curve for run in c._results.training] for c in (unbroken, resumed)))
    monkeypatch.delattr(TrainedModel, "predict")
    assert compare(resume=tmp_path / "c").runs == resumed.runs


def test_changed_settings_data_and_layers_are_refused_by_name(tmp_path):
    def fit(data, hidden=4, **settings):
        def model(input_shape):
            return torch.nn.Sequential(torch.nn.Linear(*input_shape, hidden), torch.nn.Linear(hidden, 2))

        return feduq.fit(model, data, target="outcome", resume=tmp_path / "c", **{"rounds": 2, **settings})

    a, b = patients(50), patients(60, 1)
    fit({"a": a, "b": b})
    fit({"a": a.copy(), "b": patients(60, 1)})
    with pytest.raises(feduq.FeduqError, match="rounds was 2 and is now 3"):
        fit({"a": a, "b": b}, rounds=3)
    with pytest.raises(feduq.FeduqError, match=": the training set b has changed"):
        fit({"a": a, "b": b.assign(age=b["age"].mask(b.index == 7, 1))})
    with pytest.raises(feduq.FeduqError, match="layers have changed"):
        fit({"a": a, "b": b}, hidden=5)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        ({"method": "swag"}, {"method": "swag", "samples": 3, "coverage": 0.8, "members": 2}),
        ({}, {"method": "swag", "swag_steps": 3, "swag_lr": 0.01}),
    ],
)
def test_settings_that_training_did_not_depend_on_may_change(tmp_path, first, then):
    def fit(**settings):
        return feduq.fit(net, DATA, rounds=2, calibration_share=0.25, **settings)

    fit(**first, resume=tmp_path)
    trained = (tmp_path / "0-run-global.safetensors").read_bytes()
    resumed, unbroken = fit(**then, resume=tmp_path), fit(**then)
    assert (tmp_path / "0-run-global.safetensors").read_bytes() == trained
    np.testing.assert_equal(vars(resumed.predict(X)), vars(unbroken.predict(X)))
    with pytest.raises(feduq.FeduqError, match=r"swag_steps was .* and is now 4"):
        fit(**then | {"swag_steps": 4}, resume=tmp_path)


def test_a_promise_may_change_only_while_the_same_rows_are_held_out(tmp_path):
    def fit(**settings):
        return feduq.fit("linear", blobs(20_000), workers=2, rounds=1, local_steps=1, resume=tmp_path, **settings)

    fit()
    fit(coverage_by="overall")
    with pytest.raises(feduq.FeduqError, match=r"calibration_share .* max_error leads to 0\.25"):
        fit(max_error=0.001)
    fit()


@pytest.mark.parametrize("command", [feduq.fit, partial(feduq.compare, methods="global", repeats=2)])
def test_a_resumed_job_keeps_its_plan_when_the_defaults_change(tmp_path, rounds, monkeypatch, command):
    def run(**more):
        result = command("auto", patients(300), target="outcome", workers=2, rounds=4, **more)
        return result.config, [own["nll"] for own in result.runs] if command is not feduq.fit else answers(result)

    def answers(predictor):
        return vars(predictor.predict(patients(9, 1)))

    unbroken = run()
    rounds.stop = 2 * rounds.count - 2
    with pytest.raises(KeyboardInterrupt):
        run(samples=3, resume=tmp_path)
    monkeypatch.setitem(defaults._TAKES, "mlp", {"hidden": (3,), "dropout": 0.0})
    monkeypatch.setitem(defaults.PLAIN_TRAINING, "weight_decay", 0.5)
    monkeypatch.setattr(holdout, "needed_share", lambda *_: 0.5)
    monkeypatch.setattr(encoding, "_encoding", lambda _, settings: Encoding(binned=settings.numbers == "bins"))
    np.testing.assert_equal(run(resume=tmp_path), unbroken)
    fresh = run()[0]  # whose share is a fold's in a fit
    assert (fresh["weight_decay"], fresh["calibration_share"]) == (0.5, 0.2 if command is feduq.fit else 0.5)


def test_a_damaged_plan_is_named(tmp_path):
    feduq.fit(net, DATA, rounds=1, resume=tmp_path)
    manifest = tmp_path / "checkpoint.json"
    manifest.write_text(manifest.read_text().replace('"stretch": true', '"stretch": []'))
    with pytest.raises(feduq.FeduqError, match="is damaged"):
        feduq.fit(net, DATA, rounds=1, resume=tmp_path)


def test_a_comparison_judges_its_methods_again_after_a_change(tmp_path):
    def nll(**settings):
        return feduq.compare(net, DATA, methods="swag", rounds=2, **settings).runs[0]["nll"]

    assert nll(samples=5, resume=tmp_path) != nll(samples=2, resume=tmp_path) == nll(samples=2)


@pytest.mark.parametrize(
    ("first", "change"),
    [
        ({"epsilon": 8}, {"samples": 3}),
        ({"method": "global-ensemble"}, {"members": 2}),
        ({}, {"method": "one-round"}),
        ({"method": "swag-rounds"}, {"swag_steps": 2}),
    ],
)
@pytest.mark.usefixtures("rough_accounting")
def test_settings_that_training_depended_on_may_not_change(tmp_path, first, change):
    feduq.fit(net, DATA, rounds=1, resume=tmp_path, **first)
    with pytest.raises(feduq.FeduqError, match=f"{min(change)} was the default"):
        feduq.fit(net, DATA, rounds=1, resume=tmp_path, **first, **change)


def test_a_changed_job_that_is_refused_leaves_the_checkpoint_as_it_was(tmp_path):
    def compare(width, **settings):
        def layers():
            return nn.Sequential(nn.Linear(4, width), nn.Linear(width, 3))

        feduq.compare(layers, DATA, rounds=1, resume=tmp_path, **settings)

    compare(5, methods="local-ensemble")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(feduq.FeduqError, match="layers"):
        compare(6, samples=3, methods="global,local-ensemble")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_further_method_may_not_change_the_scale_of_the_target(tmp_path):
    x = np.random.default_rng(0).normal(size=(1500, 2)).astype(np.float32)
    job = {"data": (x, np.exp(1.5 * x[:, 0])), "workers": 2, "rounds": 1, "resume": tmp_path}
    assert feduq.compare("mlp", methods="global", **job).config["target_scale"] == "log"
    with pytest.raises(feduq.FeduqError, match="trained with target_scale log"):
        feduq.compare("mlp", methods="global,one-round", **job)


def test_nothing_may_change_under_the_stored_run_of_a_users_method(tmp_path):
    feduq.compare(net, DATA, methods=[feduq.Method("mine", "swag", lr=0.01)], rounds=1, resume=tmp_path)
    with pytest.raises(feduq.FeduqError, match="swag_lr was the default"):
        feduq.compare(net, DATA, methods="global", rounds=1, swag_lr=0.1, resume=tmp_path)


def test_augmentation_goes_on_with_the_same_moves(tmp_path, rounds):
    def fit(**resume):
        return feduq.fit("linear", images(60), workers=2, rounds=4, augment="crop,flip,cutout", **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(fit, tmp_path / "c", 2)
    torch.testing.assert_close(unbroken.state_dicts(), resumed.state_dicts(), rtol=0, atol=0)


def figures(methods, model=net, **more):
    comparison = feduq.compare(model, DATA, methods=methods, **SETTINGS, **more)
    return comparison.to_frame().drop(columns="train_seconds")


@pytest.mark.parametrize("first", ["global", "global-ensemble"])
def test_methods_may_be_added_to_a_comparison(tmp_path, first):
    figures(first, resume=tmp_path / "c")
    for trial in (tmp_path / "c").glob("*-trial-*"):
        trial.unlink()
    both = "global,global-ensemble"
    pd.testing.assert_frame_equal(figures(both, resume=tmp_path / "c"), figures(both), rtol=1e-4)


@pytest.mark.usefixtures("rough_accounting")
def test_a_private_comparison_keeps_its_methods(tmp_path):
    def compare(methods):
        feduq.compare(net, DATA, methods=methods, epsilon=8, rounds=2, resume=tmp_path / "c")

    compare("global")
    with pytest.raises(feduq.FeduqError, match="methods was"):
        compare("mc-dropout")


@pytest.mark.parametrize("lost", ["behind", "damaged"])
def test_an_ensemble_trains_what_is_lost_of_its_first_member(tmp_path, rounds, lost):
    folder, methods = tmp_path / "c", "global,global-ensemble"
    first, rounds.stop = folder / "0-run-global.safetensors", 1
    with pytest.raises(KeyboardInterrupt):
        figures(methods, resume=folder)
    early, rounds.stop = first.read_bytes(), 6
    with pytest.raises(KeyboardInterrupt):
        figures(methods, resume=folder)
    first.write_bytes(early if lost == "behind" else early[:-8] + b"ruined!!")
    if lost == "damaged":
        with pytest.raises(feduq.FeduqError, match=r"0-run-global\.safetensors is damaged.*Remove it"):
            figures(methods, resume=folder)
        first.unlink()
    assert figures(methods, resume=folder).equals(figures(methods))


def test_a_method_that_diverges_leaves_the_finished_ones(cli, files, rounds):
    line = "compare --train train.npz --workers 2 --rounds 3 --out out"
    assert "diverged" in cli(f"{line} --methods global --lr 1e30")[2]
    assert not list(files.glob("out*"))
    status, out, said = cli(f"{line} --swag-lr 1e30 --methods global,swag")
    assert (status, "diverged" in said, "swag failed" in " ".join(out.split())) == (0, True, True)
    assert pd.read_csv(files / "out/results.csv")["method"].tolist() == ["global"]


def test_a_command_that_is_refused_leaves_the_checkpoint(cli, files, rounds):
    line, rounds.stop = "--train train.npz --workers 2 --rounds 3 --out out", 2
    assert cli(f"compare {line} --methods global")[0] == 130
    assert "the command was compare and is now fit" in cli(f"fit {line} --resume")[2]
    assert "nope.npz" in cli(f"compare {line} --ood nope.npz --overwrite")[2]
    assert cli(f"compare {line} --methods global --resume")[0] == 0
    assert rounds.count == 3


def test_overwrite_starts_again_and_leaves_no_checkpoint(cli, files, rounds):
    line, rounds.stop = "fit --train train.npz --workers 2 --rounds 3 --out out", 2
    assert "no checkpoint" in cli(f"{line} --resume")[2]
    assert cli(f"{line} --overwrite --lr 0.01")[0] == 0
    assert rounds.count == 2 + 3
    assert not list(files.glob("out.*"))


def test_other_layers_are_refused_before_the_next_method_trains(tmp_path, rounds):
    def model():
        return net(dropout)

    dropout = 0.3
    figures("global", model, resume=tmp_path / "c")
    rounds.count, dropout = 0, 0.1
    with pytest.raises(feduq.FeduqError, match="layers have changed"):
        figures("global,rotating-ensemble", model, resume=tmp_path / "c")
    assert rounds.count == 0


def test_test_sets_in_another_order_are_refused(tmp_path):
    a, b = sites(20, 30)
    figures("global", test={"a": a, "b": b}, resume=tmp_path / "c")
    with pytest.raises(feduq.FeduqError, match="order of the test sets"):
        figures("global", test={"b": b, "a": a}, resume=tmp_path / "c")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("checkpoint.json", '{"format": 99}', "has format 99"),
        ("checkpoint.json", "{", "is damaged"),
        ("notes.txt", "mine", "holds no checkpoint"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_refused_and_left_alone(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(feduq.FeduqError, match=message):
        figures("global", resume=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [text]


def test_a_write_that_fails_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    folder = Checkpoints(tmp_path, {}, {})
    folder.write("run", {}, {"round": 1})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(feduq.FeduqWarning, match="No space left"):
        folder.write("run", {}, {"round": 2})
    assert folder.read("run", "cpu")[1] == {"round": 1}


def test_a_killed_command_resumes(cli, files):
    line = "fit --train train.npz --hidden 8 --rounds 300 --keep-momentum --workers 3 --out"
    with subprocess.Popen(
        [sys.executable, "-m", "feduq", *line.split(), "killed"], stderr=subprocess.DEVNULL
    ) as process:
        while not any(files.glob("killed.checkpoint/0-run-*.safetensors")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "--resume" in cli(f"{line} killed")[2]
    assert cli(f"{line} killed --resume")[0] == cli(f"{line} unbroken")[0] == 0
    digests = [json.loads((files / out / "model.json").read_text())["weights_sha256"] for out in ("killed", "unbroken")]
    assert digests[0] == digests[1]
    assert not list(files.glob("*.checkpoint"))

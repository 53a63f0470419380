import json
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from samples import blobs, net, normed, patients, sites

import feduq
from feduq.methods.registry import METHODS
from feduq.pipeline import checkpoints
from feduq.worker.local import LocalWorkers

DATA, X = sites(40, 70, 55), blobs(9, seed=5)[0]
SETTINGS = {"rounds": 4, "members": 2, "swag_rounds": 3, "keep_momentum": True, "local_steps": 3, "participation": 0.7}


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
        monkeypatch.setattr(checkpoints, "_INTERVAL", 0)
        monkeypatch.setattr(checkpoints, "_PATIENCE", 0)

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


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("more", [{"engine": "loop"}, {"engine": "batched", "optimizer": "adamw"}])
def test_a_stopped_fit_ends_bit_for_bit_as_an_unbroken_one_and_redoes_no_round(tmp_path, rounds, method, more):
    def fit(**resume):
        return feduq.fit(normed, DATA, method=method, **SETTINGS, **more, **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(fit, tmp_path / "c", 2)
    assert (resumed.sample(X) == unbroken.sample(X)).all()
    assert resumed._record.cost.bytes_up == unbroken._record.cost.bytes_up


def test_a_stopped_comparison_gives_the_same_runs_and_judges_no_method_twice(tmp_path, rounds, monkeypatch):
    def compare(**resume):
        methods = "global,global-ensemble,local-ensemble,swag"
        return feduq.compare(net, DATA, ood=X, methods=methods, repeats=2, **SETTINGS, **resume)

    unbroken, resumed = rounds.unbroken_and_resumed(compare, tmp_path / "c", 3)
    assert resumed.to_frame().drop(columns="train_seconds").equals(unbroken.to_frame().drop(columns="train_seconds"))
    np.testing.assert_equal(*(vars(c._findings.trials["swag"].test) for c in (unbroken, resumed)))
    np.testing.assert_equal(*([run.curve for run in c._findings.training] for c in (unbroken, resumed)))
    monkeypatch.delattr(feduq.Predictor, "_samples")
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


def test_a_killed_command_resumes(cli, files):
    line = "fit --train train.npz --hidden 8 --rounds 300 --keep-momentum --workers 3 --out"
    with subprocess.Popen(
        [sys.executable, "-m", "feduq", *line.split(), "killed"], stderr=subprocess.DEVNULL
    ) as process:
        while not (files / "killed.checkpoint" / "0-run-global.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "--resume" in cli(f"{line} killed")[2]
    assert cli(f"{line} killed --resume")[0] == cli(f"{line} unbroken")[0] == 0
    digests = [json.loads((files / out / "model.json").read_text())["weights_sha256"] for out in ("killed", "unbroken")]
    assert digests[0] == digests[1]
    assert not list(files.glob("*.checkpoint"))

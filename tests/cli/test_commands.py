import io
import json
import pickle
import subprocess
import sys
import tomllib

import numpy as np
import pandas as pd
import pytest
from samples import blobs

import feduq
from feduq.cli.commands import DEMO
from feduq.worker.local_workers import LocalWorkers

MODELS = """
from torch import nn
def make(input_shape, outputs): return nn.Sequential(nn.Dropout(0.1), nn.Linear(input_shape[0], outputs))
def wide(): return nn.Linear(4, 7)
"""


def results(path):
    runs = json.loads((path / "results.json").read_text())["runs"]
    return [{key: value for key, value in run.items() if key != "train_seconds"} for run in runs]


def test_fit_predict_and_evaluate_agree_with_the_library(cli, files):
    assert cli("fit --train train.npz --method swag --rounds 3 --hidden 8 --out model")[:2] == (0, "")
    status, out, _ = cli("predict model test.npz")
    table, expected = pd.read_csv(io.StringIO(out)), feduq.load("model").predict("test.npz")
    assert status == 0
    assert list(table)[:6] == ["row", "prediction", "confidence", "status", "set", "entropy"]
    assert table["row"].tolist() == list(range(120))
    np.testing.assert_allclose(table[["p_0", "p_1", "p_2"]], expected.probabilities, rtol=5e-7)
    assert cli("predict model test.npz --out p.csv")[0] == 0
    assert (files / "p.csv").read_text() == out
    assert cli("evaluate model --test test.npz --ood far.npz --out judged")[0] == 0
    (run,) = results(files / "judged")
    assert run["accuracy"] == (table["prediction"] == blobs(120)[1]).mean()
    assert list(run["ood"]) == ["far"]


def test_the_written_config_repeats_the_run_and_flags_win(cli, files):
    (files / "my.toml").write_text('rounds = 9\nlocal_epochs = 2\nmethods = ["global"]\nhidden = "8"\nworkers = 3')
    assert cli("compare --train train.npz --ood far.npz --config my.toml --rounds 2 --local-steps 2 --out a")[0] == 0
    config = tomllib.loads((files / "a" / "config.toml").read_text())
    assert (config["rounds"], config["local_steps"], config["model"], config["workers"]) == (2, 2, "mlp", 3)
    assert cli("compare --config a/config.toml --out b")[0] == 0
    assert results(files / "a") == results(files / "b")
    assert cli("fit --config a/config.toml --out model")[0] == 0


def test_a_flag_undoes_the_choices_that_followed_from_the_configs_value(cli, files):
    assert cli("fit --train train.npz --rounds 1 --out a")[0] == 0
    assert cli("fit --config a/config.toml --optimizer adamw --train train.npz --train test.npz --out b")[0] == 0
    assert feduq.load("b").config["lr"] < feduq.load("a").config["lr"] / 10


def test_overwrite_spares_the_input_and_other_kinds_of_output(cli, files):
    assert cli("fit --train train.npz --rounds 1 --out model")[0] == 0
    for line in ("predict model test.npz --out test.npz", "evaluate model --test test.npz --out model"):
        assert cli(f"{line} --overwrite")[0] == 2


def test_an_own_model_is_named_again_to_load_it_and_can_get_swag_later(cli, files):
    (files / "mine.py").write_text(MODELS)
    assert cli("fit --train train.npz --train test.npz --model mine.py:make --rounds 2 --out model")[0] == 0
    assert list(json.loads((files / "model" / "model.json").read_text())["workers"]) == ["test", "train"]
    status, _, error = cli("predict model test.npz")
    assert status == 2
    assert "--model" in error
    assert cli("fit --train train.npz --model mine.py:make --start-from model --rounds 0 --method swag --out s")[0] == 0
    assert "variance" in cli("predict s test.npz --model mine.py:make")[1]


def test_output_is_replaced_only_on_request_and_the_users_files_stay(cli, files):
    (files / "model").mkdir()
    (files / "model" / "notes.txt").write_text("mine")
    status, _, error = cli("fit --train train.npz --rounds 1 --out model")
    assert status == 2
    assert "--overwrite" in error
    assert cli("fit --train train.npz --rounds 1 --out model --overwrite")[0] == 0
    assert (files / "model" / "notes.txt").read_text() == "mine"
    assert feduq.load("model").config["rounds"] == 1


@pytest.fixture
def bad_files(files):
    x, y = blobs(30)
    holed = x.copy()
    holed[4, 2] = np.nan
    arrays = {
        "short": {"x": x, "y": y[:-1]},
        "narrow": {"x": x[:, :3], "y": y},
        "nan": {"x": holed, "y": y},
        "unlabelled": {"x": x},
        "single": {"x": x, "y": y * 0},
        "objects": {"x": x, "y": y.astype(object)},
        "onehot": {"x": x, "y": np.eye(3)[y]},
        "strangers": {"x": x, "y": y + 10},
    }
    for name, content in arrays.items():
        np.savez(files / name, **content)
    (files / "pickled.npz").write_bytes(pickle.dumps((x, y)))
    (files / "cut.npz").write_bytes((files / "train.npz").read_bytes()[:900])
    (files / "mine.py").write_text(MODELS)
    (files / "typo.toml").write_text("local_epoch = 2")
    return files


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--train short.npz", "x has 30 rows, but y has 29"),
        ("--train train.npz --train narrow.npz", "differ in shape"),
        ("--train train.npz --test narrow.npz", "narrow.npz holds float rows of shape 3"),
        ("--train train.npz --ood narrow.npz", "narrow.npz holds float rows of shape 3"),
        ("--train train.npz --test strangers.npz", "No label of strangers.npz"),
        ("--train nan.npz", "nan.npz: x[4, 2] is NaN"),
        ("--train unlabelled.npz", "has no labels"),
        ("--train single.npz --workers 2", "At least two classes"),
        ("--train onehot.npz", "one-hot"),
        ("--train train.npz --workers 500", "too few for 500 workers"),
        ("--train pickled.npz", "pickle"),
        ("--train objects.npz", "pickled objects"),
        ("--train cut.npz", "truncated"),
        ("--train absent.npz", "absent.npz does not exist"),
        ("--train train.npz --train train.npz", "given twice"),
        ("--train train.npz --model mine.py:wide", "must be [3, 3]"),
        ("--train train.npz --model mine.py:absent", 'no function or class "absent"'),
        ("--train train.npz --model cnn", "needs images"),
        ("--train train.npz --methods swog", 'Did you mean "swag"'),
        ("--train train.npz --methods coordinators-fixed --workers 3 --members 5", "need a worker each"),
        ("--train train.npz --ood-classes 9", "no training row has that label"),
        ("--train train.npz --config typo.toml", 'Did you mean "local_epochs"'),
        ("--train train.npz --rounds 0", "needs start_from"),
        ("--train train.npz --rounds many", "--rounds"),
        ("--train train.npz --device abacus", "abacus"),
        ("", "Pass --train"),
    ],
)
def test_bad_input_gets_one_message_before_training_and_leaves_nothing(cli, bad_files, monkeypatch, arguments, message):
    monkeypatch.delattr(LocalWorkers, "train")
    before = set(bad_files.iterdir())
    status, out, error = cli(f"compare {arguments} --out deep/out")
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert message in error
    assert {path for path in bad_files.iterdir() if path.name != "__pycache__"} == before


def test_divergence_leaves_no_output(cli, files):
    status, _, error = cli("fit --train train.npz --lr 1e9 --rounds 4 --out model")
    assert status == 2
    assert "diverged" in error
    assert not (files / "model").exists()


def test_help_groups_the_settings_and_does_not_import_torch():
    code = "import sys; from feduq.cli.main import run; run(['fit', '--help']); assert 'torch' not in sys.modules"
    out = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert out.index("--train") < out.index("Splits") < out.index("--local-epochs")


def test_the_demo_runs_every_method_and_global_reaches_95_percent(cli, tmp_path, monkeypatch):
    def results_with(**changes):
        with monkeypatch.context() as patch:
            patch.setattr("feduq.cli.commands.DEMO", DEMO | changes)
            assert cli("demo --out demo --overwrite")[0] == 0
        return pd.read_csv(tmp_path / "demo" / "results.csv")

    assert results_with(rounds=2, repeats=1)["method"].nunique() >= 8
    assert results_with(methods="global")["accuracy"].mean() >= 0.95


def test_a_fraction_is_not_rounded_to_a_whole_number(cli, files):
    status, _, said = cli("fit --train train.npz --local-steps 1.5 --out model")
    assert status == 2
    assert "--local-steps" in said
    assert "whole number" in said


def test_a_second_job_into_the_same_folder_is_refused_while_the_first_runs(cli, files, monkeypatch):
    line, second, train = "fit --train train.npz --workers 2 --rounds 2 --out model", [], LocalWorkers.train

    def meanwhile(workers, request):
        if request.round == 1:
            second.append(cli(f"{line} --overwrite --seed 1"))
            with pytest.raises(feduq.FeduqError, match="Another job"):
                feduq.fit("linear", "train.npz", resume="model.checkpoint")
        return train(workers, request)

    monkeypatch.setattr(LocalWorkers, "train", meanwhile)
    assert cli(line)[0] == 0
    assert (second[0][0], "Another job is writing to model" in second[0][2]) == (2, True)
    assert (feduq.load("model").config["seed"], list(files.glob(".*"))) == (0, [])


def test_kept_columns_all_stay_and_a_files_name_prints_no_escape_code(cli):
    x, y = blobs(120)
    names = ["status", "input_status", "reason", "status_reason"]
    rows = pd.DataFrame({"a": x[:, 0], "y": y} | {name: f"my {name}" for name in names})
    for name in ("rows.csv", "odd\x1b[5m.csv"):
        rows.to_csv(name, index=False)
    assert cli("fit --train rows.csv --target y --model linear --method global --rounds 1 --out model")[0] == 0
    first = pd.read_csv(io.StringIO(cli("predict model rows.csv --keep", ",".join(names))[1])).iloc[0]
    assert first[["input_input_status", *names[1:]]].tolist() == [f"my {name}" for name in names]
    assert first.index[-1] == "status_status_reason"
    status, out, err = cli("evaluate model --test rows.csv --ood odd\x1b[5m.csv --out out\x1b[5m")
    assert (status, "odd [5m" in out, "\x1b" in out + err) == (0, True, False)

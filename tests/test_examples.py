import ast
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import feduq
from feduq.cli import main

FOLDER = Path(__file__).parents[1] / "examples"


def evidential(found):
    row = found["table"].loc["evidential"]
    assert row["accuracy"] > 0.93
    assert row["ood.classes-8-9.vacuity.auroc"] > 0.85


def krum(found):
    accuracy = {run["method"]: run["accuracy"] for run in found["comparison"].runs}
    assert accuracy["krum"] > 0.8 > 0.5 > accuracy.get("global", 0)


def nearest_neighbour(found):
    assert 5 < len(found["losses"]) == len(found["run"]["rounds"]) < 500
    assert found["run"]["ood"]["eights and nines"]["knn"]["auroc"] > 0.85


def fleet(found):
    answers, left = found["answers"], found["new"]["days_left"].to_numpy()
    assert np.sqrt(np.mean((answers.mean - left)[19:] ** 2)) < left[19:].std() / 3
    assert set(found["doubts"].status[60:]) == {"unfamiliar"}
    assert found["exported"][0] == pytest.approx(answers.mean[-1], abs=0.01)


CHECKS = {check.__name__: check for check in (evidential, krum, nearest_neighbour)}


@pytest.fixture
def commands_in_process(monkeypatch):
    """Runs `python -m feduq` in this process, which has imported torch already."""
    in_another = subprocess.run

    def here(command, **options):
        if command[:3] != [sys.executable, "-m", "feduq"]:
            return in_another(command, **options)
        assert main.run(command[3:]) == 0
        return subprocess.CompletedProcess(command, 0, "")

    monkeypatch.setattr(subprocess, "run", here)


@pytest.mark.usefixtures("commands_in_process", "torchlib_read_once")
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_prints(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out
    if check := (CHECKS | {"fleet": fleet}).get(path.stem):
        check(found)


@pytest.mark.parametrize("name", CHECKS)
def test_an_example_of_an_own_idea_is_short_and_uses_only_public_names(name):
    text = (FOLDER / f"{name}.py").read_text(encoding="utf-8")
    assert len(text.splitlines()) < 60
    assert "from feduq" not in text
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
            assert ast.unparse(node.value) != "feduq" or node.attr in feduq.__all__

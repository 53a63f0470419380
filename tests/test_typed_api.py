"""The keywords' types, and the other files that are made from the code."""

import inspect
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import feduq
from feduq.config.keywords import Keywords
from feduq.config.settings import FIELDS

ROOT = Path(__file__).parents[1]
GENERATED = runpy.run_path(str(ROOT / "scripts/generate.py"))["FILES"]

PROGRAM = """\
import torch
import feduq
m, d = "mlp", "rows.csv"
feduq.fit(m, d, rounds=3, lr=1, hidden=[8, 8], ood_classes=[8, 9], optimizer=lambda w: torch.optim.Adam(w))
feduq.compare(m, d, methods=["swag", feduq.Method("prox", proximal=0.1)], on_round=lambda info: info.round > 2)
feduq.fit(m, d, aggregator=lambda updates, weights: weights @ updates).features(d)
feduq.fit(m, d, roundz=3)  # wrong
feduq.fit(m, d, rounds="3")  # wrong
feduq.fit(m, d, lr_schedule="cosin")  # wrong
feduq.fit(m, d, methods=["swag"])  # wrong
feduq.compare(m, d, on_round=lambda info: info.epoch)  # wrong
feduq.Method("mine", workers=3)  # wrong
feduq.fitt(m, d)  # wrong
feduq.fit(m, d, optimizer=lambda w: torch.optim.Adam(w, "fast"))  # wrong
feduq.fit(m, d, loss=lambda outputs, y: outputs.average())  # wrong
"""
# Reading every library takes mypy a minute, so it reads only those whose types the public names have.
CONFIG = """\
[mypy]
cache_dir = .mypy_cache/typed_api
follow_imports = skip

[mypy-feduq.*,numpy.*,torch,torch._C.*,torch._tensor,torch.types,torch.nn.*,torch.optim.*,torch.utils.data.*]
follow_imports = silent
"""


def test_mypy_rejects_the_wrong_calls_and_only_those(tmp_path):
    (path := tmp_path / "program.py").write_text(PROGRAM)
    (config := tmp_path / "mypy.ini").write_text(CONFIG)
    command = [sys.executable, "-m", "mypy", "--config-file", config, path]
    checked = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", checked.stdout, re.M)}
    assert rejected == {n for n, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, checked.stdout


def test_every_setting_is_a_typed_keyword():
    named = {*inspect.signature(feduq.fit).parameters, *inspect.signature(feduq.compare).parameters}
    assert FIELDS.keys() - named == Keywords.__annotations__.keys()


@pytest.mark.parametrize("path", GENERATED)
def test_a_generated_file_is_up_to_date(path):
    assert (ROOT / path).read_text(encoding="utf-8") == GENERATED[path](), "Run make generate."

"""What the check of `make lint` takes for a branch on the kind of task or encoder."""

import runpy
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parents[1] / "scripts/check_branches.py"))
ON_TASK = [
    "a if schema.classes else b",
    "n = len(classes) or 1",
    "n = max(1, len(task.classes))",
    "if (k := len(task.classes)) > 0: pass",
    "isinstance(task, Regression | None)",
    "match task:\n case Classification(): pass",
    "task.name in ('regression', 'other')",
    "'rmse' in run",
    "(p := prediction.probabilities) is None",
]
ON_ENCODER = ["isinstance(e, TextEncoder)", "type(e) is TableEncoder", "own.kind != 'image'", "s.encoder.kind == name"]
ON_NEITHER = ["for label in task.classes: pass", "len(classes) == 2", "feature.kind == 'text'", "mean is None"]


@pytest.mark.parametrize("code", ON_TASK + ON_ENCODER + ON_NEITHER)
def test_a_file_counts_if_it_asks_for_a_kind_outside_its_home(code, tmp_path):
    (tmp_path / "home").mkdir()
    for name in ("away.py", "home/own.py"):
        (tmp_path / name).write_text(code)
    for asks, cases in (("asks_task", ON_TASK), ("asks_encoder", ON_ENCODER)):
        assert list(CHECK["branching_files"](tmp_path, CHECK[asks], ("home/",))) == ["away.py"] * (code in cases)

"""Writing the folder of `monitor`: monitor.json and report.html."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feduq.atomic_write import staged
from feduq.evaluation.drift_tests import LEAST_SIZE
from feduq.evaluation.drift_verdict import LEVEL
from feduq.report import drift_findings, drift_plots
from feduq.report.plot_style import styled
from feduq.report.templates import template


def write_drift_report(path: Path, overwrite: bool, result: Mapping[str, Any]) -> None:
    """Write both files into a folder, whole or not at all."""
    with styled():
        draws = drift_plots.by_group, drift_plots.sizes, drift_plots.before_and_after
        plots = [plot for draw in draws if (plot := draw(result))]
    page = template("drift.html").render(
        result=result, plots=plots, words=drift_findings, least_size=LEAST_SIZE, level=LEVEL
    )
    with staged(path, overwrite) as folder:
        (folder / "monitor.json").write_text(json.dumps(result, indent=1, allow_nan=False), encoding="utf-8")
        (folder / "report.html").write_text(page, encoding="utf-8")

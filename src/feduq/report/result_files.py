"""Writing the folder of a job's results: results.json, results.csv, config.toml and report.html."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pandas as pd

from feduq.atomic_write import check_folder, staged
from feduq.config.config_file import write_config
from feduq.evaluation.results import Results
from feduq.inference.csv_output import escape_formula
from feduq.report.repeat_statistics import flatten

FORMAT = 1
# Too many for one row of a table.
_NESTED = (
    *("classes", "workers", "tests", "subgroups", "absent", "withheld", "poisoned", "standing_out", "noise"),
    *("rounds", "definition", "curves", "confusion", "importance"),
)


def as_frame(runs: Iterable[dict[str, Any]], keep: Iterable[str] = ()) -> pd.DataFrame:
    """Return a row for each run, without its nested parts but for those to `keep`. An interval is two columns."""
    dropped = set(_NESTED) - set(keep)

    def plain(run: dict[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in run.items() if name not in dropped}
        for name in own.keys() & {"alone", "recalibrated"}:
            own[name] = plain(own[name] or {})
        ends = {
            name: dict(zip(("low", "high"), pair or (None, None), strict=True))
            for name, pair in own.get("intervals", {}).items()
        }
        return own | {"intervals": ends}

    return pd.DataFrame([flatten(plain(run)) for run in runs])


def write_results(path: Path, overwrite: bool, results: Results, frame: pd.DataFrame) -> None:
    """Write all four files into a folder, whole or not at all. `frame` is the content of results.csv."""
    from feduq.report.html_page import render  # matplotlib is slow to import, and only this needs it

    check_folder(path, overwrite, "model.json")
    with staged(path, overwrite) as folder:
        content = {"format": FORMAT, "config": results.config, "runs": results.runs, "failures": results.failures}
        content |= {"left_out": results.left_out} if results.left_out else {}
        (folder / "results.json").write_text(json.dumps(content, indent=1, allow_nan=False), encoding="utf-8")
        escaped = frame.map(escape_formula).rename(columns=escape_formula)
        escaped.to_csv(folder / "results.csv", index=False, lineterminator="\r\n")  # so that a \r in a cell is quoted
        write_config(folder, results.config)
        (folder / "report.html").write_text(render(results), encoding="utf-8")

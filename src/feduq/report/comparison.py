"""The result of a comparison, and its files."""

import json
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from feduq.atomic_write import check_folder, staged
from feduq.config.config_file import write_config
from feduq.evaluation.results import Results
from feduq.inference.csv_output import escape_formula
from feduq.report.repeat_statistics import flatten, methods

FORMAT = 1
_NESTED = (
    "classes",
    "workers",
    "tests",
    "absent",
    "withheld",
    "poisoned",
    "standing_out",
    "noise",
    "rounds",
    "definition",
)  # too many for one row of a table


class Comparison:
    """The figures of all methods and repeats, as `compare` returns them. Its constructor is internal."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @property
    def runs(self) -> list[dict[str, Any]]:
        """One dict for each method and repeat, as in results.json."""
        return self._results.runs

    @property
    def config(self) -> dict[str, Any]:
        """The settings, those that feduq chose included."""
        return self._results.config

    @property
    def failures(self) -> list[dict[str, Any]]:
        """The runs that are missing because their method failed: for each its `method`, its `seed` and the `error`."""
        return self._results.failures

    def to_frame(self) -> pd.DataFrame:
        """Give a DataFrame with one row for each run, and columns such as `accuracy` and `errors.entropy.auroc`."""
        return pd.DataFrame([flatten({k: v for k, v in run.items() if k not in _NESTED}) for run in self.runs])

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write results.json, results.csv, config.toml and report.html into a folder."""
        from feduq.report.html_page import render  # matplotlib is slow to import, and only this needs it

        check_folder(Path(path), overwrite, "model.json")
        with staged(Path(path), overwrite) as folder:
            results = {"format": FORMAT, "config": self.config, "runs": self.runs, "failures": self.failures}
            (folder / "results.json").write_text(json.dumps(results, indent=1, allow_nan=False), encoding="utf-8")
            self.to_frame().map(escape_formula).rename(columns=escape_formula).to_csv(
                folder / "results.csv", index=False
            )
            write_config(folder, self.config)
            (folder / "report.html").write_text(render(self._results), encoding="utf-8")

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(methods(self.runs))}: {len(self.runs)} runs>"

"""The results of a comparison and of a validation, as the user gets them."""

from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from feduq.evaluation.results import Results
from feduq.report.repeat_statistics import methods
from feduq.report.result_files import as_frame, write_results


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
        return as_frame(self.runs)

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write results.json, results.csv, config.toml and report.html into a folder."""
        write_results(Path(path), overwrite, self._results, self.to_frame())

    def __repr__(self) -> str:
        return f"<Comparison of {', '.join(methods(self.runs))}: {len(self.runs)} runs>"


class Validation:
    """The figures at every worker that was left out, as `validate` returns them. Its constructor is internal."""

    def __init__(self, results: Results) -> None:
        self._results = results

    @property
    def left_out(self) -> list[dict[str, Any]]:
        """One dict for each worker, as in results.json: its name as `worker`, and the federated model's figures.

        Nested in it are `alone` and `recalibrated`, which are None for a worker with too few rows.
        """
        return self._results.left_out

    def to_frame(self) -> pd.DataFrame:
        """Give a DataFrame with one row for each worker, and columns such as `auroc` and `recalibrated.coverage`."""
        return as_frame(self.left_out, ["classes"])

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write results.json, results.csv, config.toml and report.html into a folder."""
        write_results(Path(path), overwrite, self._results, self.to_frame())

    def __repr__(self) -> str:
        return f"<Validation at {len(self.left_out)} workers>"

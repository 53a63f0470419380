"""The cohort table as the user gets it: a DataFrame, and a page that is drawn from describe.json alone."""

import json
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feduq.atomic_write import check_folder, staged
from feduq.cohort.differences import LEAST_DIFFERENCE, LEVEL
from feduq.cohort.sites import Entry

_UNITS = {"time": " (seconds)"}
_MEDIANS = {"median_follow_up": "median follow-up", "median_survival": "median time to event"}


class Description:
    """The cohort table, as `describe` returns it. Its constructor is internal."""

    def __init__(self, figures: Entry) -> None:
        self._figures = figures

    def to_frame(self) -> pd.DataFrame:
        """Give the table as it is printed: texts, by column and measure, for `All` and for each site."""
        lines = list(_lines(self._figures))
        index = pd.MultiIndex.from_tuples([line[:2] for line in lines], names=["column", "measure"])
        return pd.DataFrame([line[2] for line in lines], index, ["All", *self._figures["rows"]["sites"]])

    def save(self, path: str | PathLike[str], overwrite: bool = False) -> None:
        """Write report.html and describe.json into a folder."""
        from feduq.cohort.curve_plot import curves  # matplotlib is slow to import, and only this needs it
        from feduq.report.html_page import template

        check_folder(Path(path), overwrite, "results.json", "model.json", "monitor.json")
        figures = self._figures
        page = template("cohort.html").render(
            **figures, lines=list(_lines(figures)), plot=curves(figures), least=LEAST_DIFFERENCE, level=LEVEL
        )
        with staged(Path(path), overwrite) as folder:
            (folder / "describe.json").write_text(json.dumps(figures, indent=1, allow_nan=False), encoding="utf-8")
            (folder / "report.html").write_text(page, encoding="utf-8")

    def __repr__(self) -> str:
        return f"<Description of {self._figures['rows']['all']['rows']:,} rows>"


def _lines(figures: Entry) -> Iterator[tuple[str, str, list[str]]]:
    """Yield each line of the table: its column, its measure, and the texts for all rows and for each site."""
    yield "Rows", "", [f"{own['rows']:,}" for own in _parts(figures["rows"])]
    for entry in figures["outcome"]:
        yield from _lines_of(entry)
    for name, title in _MEDIANS.items() if figures["survival"] else ():
        yield figures["outcome"][-1]["name"], title, [_number(own[name]) for own in _parts(figures["survival"])]
    for entry in figures["columns"]:
        yield from _lines_of(entry)


def _lines_of(entry: Entry) -> Iterator[tuple[str, str, list[str]]]:
    if "all" in entry:
        yield entry["name"], f"median [Q1, Q3]{_UNITS.get(entry['kind'], '')}", [*map(_text, _parts(entry))]
    for name, line in entry.get("levels", {}).items():
        yield entry["name"], name, [*map(_text, _parts(line))]
    for name in ("other", "missing"):
        if entry.get(name) and any(own["rows"] != 0 for own in _parts(entry[name])):
            yield entry["name"], f"({name})", [*map(_text, _parts(entry[name]))]


def _parts(line: Mapping[str, Any]) -> list[Entry]:
    return [line["all"], *line["sites"].values()]


def _text(cell: Entry) -> str:
    if "median" not in cell:
        text = "–" if cell["rows"] is None else f"{cell['rows']:,} ({cell['share']:.1%})"
    else:
        text = _number(cell["median"]) + (cell["q1"] is not None) * f" [{_number(cell['q1'])}, {_number(cell['q3'])}]"
    return text + " *" * cell.get("differs", False) + " †" * cell.get("partial", False)


def _number(value: float | str | None) -> str:
    return (
        "–" if value is None else value if isinstance(value, str) else np.format_float_positional(value + 0.0, trim="-")
    )

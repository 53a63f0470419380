"""The tables of one run's figures over all rows, at each site and in each subgroup."""

from collections.abc import Callable, Sequence
from typing import Any

from feduq.evaluation.results import Results
from feduq.report.parts import Part, site_parts, subgroup_parts
from feduq.report.repeat_statistics import lookup
from feduq.report.tables import Cell, Column, Table

_MOST_PARTS, _MOST_CLASSES = 100, 4
_PERCENT: Callable[[float], str] = "{:.0%}".format


def part_tables(results: Results) -> list[Table]:
    """Tabulate the run that the report is about and, after `validate`, the two models that stand beside it."""
    if (run := results.subject) is None:
        return []
    sites, subgroups = site_parts(results), subgroup_parts(results)
    title = "All rows" + ", each site" * bool(sites) + ", each subgroup" * bool(subgroups)
    tables = [_table(results, title, [Part("all rows", run), *subgroups, *sites])]
    for key, title in (("recalibrated", "Each site after calibrate"), ("alone", "Each site alone")):
        if parts := [Part(site.name, site.figures[key]) for site in sites if results.left_out and site.figures[key]]:
            tables.append(_table(results, title, parts))
    return tables


def _table(results: Results, title: str, parts: Sequence[Part]) -> Table:
    shown = parts[:_MOST_PARTS]
    columns = [c for c in _columns(results) if any(lookup(part.figures, c.path) is not None for part in shown)]
    rows = [((part.name,), [_cell(column, part.figures) for column in columns]) for part in shown]
    note = f"The first {_MOST_PARTS} of {len(parts):,}. results.json has all." if len(parts) > _MOST_PARTS else ""
    return Table(title, ("",), columns, rows, note)


def _columns(results: Results) -> list[Column]:
    task = results.task
    mean, two = task.show, "{:z.2f}".format
    labels = list(map(str, results.schema.classes)) if len(results.schema.classes) <= _MOST_CLASSES else []
    group = f"Mean {task.outcome_name}"
    return [
        Column(" ", "rows", ("rows",), "{:,.0f}".format),
        *(Column("Quality", title, (name,), "{:.3f}".format) for name, (title, *_) in task.own_figures.items()),
        Column("Quality", "AUROC", ("auroc",), two),
        Column("Quality", task.headline_title, (task.headline,), mean),
        Column("Quality", "baseline", ("baseline", task.headline), mean),
        Column(group, "predicted", ("calibration", "predicted"), mean),
        Column(group, task.observed_name, ("calibration", "observed"), mean),
        Column("Calibration", "slope", ("calibration", "slope"), two),
        Column("Calibration", "intercept", ("calibration", "intercept"), task.show_intercept),
        Column("Coverage", "all", ("coverage",), _PERCENT),
        *(Column("Coverage", label, ("classes", label, "coverage"), _PERCENT) for label in labels),
        Column("ok answers", "share", ("status", "ok", "share"), _PERCENT),
        Column("ok answers", task.error_title, ("status", "ok", task.headline), lambda own: mean(task.as_error(own))),
        Column("Unfamiliar", "share", ("status", "unfamiliar", "share"), _PERCENT),
    ]


def _cell(column: Column, figures: dict[str, Any]) -> Cell:
    """Format a figure. An AUROC, an RMSE and a slope are followed by their interval."""
    if (value := lookup(figures, column.path)) is None:
        return Cell("–")
    ends = column.path in (("auroc",), ("rmse",), ("calibration", "slope")) and figures["intervals"][column.path[-1]]
    return Cell(column.show(value), " to ".join(map(column.show, ends)) if ends else "")

"""Rendering report.html, a single file that opens offline."""

from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from feduq.evaluation.results import Results
from feduq.report import coverage_plots, score_plots, training_plots
from feduq.report.image_gallery import gallery
from feduq.report.method_notes import method_notes
from feduq.report.plot_style import styled
from feduq.report.tables import Table, detail_tables, gain_table, main_table
from feduq.report.text_summary import verdict

_FIGURES = (
    coverage_plots.coverage,
    coverage_plots.set_sizes,
    score_plots.against_truth,
    score_plots.roc_curves,
    score_plots.histograms,
    score_plots.reliability,
    score_plots.retention,
    training_plots.traffic,
    training_plots.learning_curves,
    training_plots.class_mix,
)


def render(results: Results) -> str:
    """Return the HTML of the report, with its tables and plots embedded."""
    with styled():
        # Rows that stayed at their sites leave no predictions to draw.
        plots = [
            plot for draw in (_FIGURES if results.by_method else [coverage_plots.coverage]) if (plot := draw(results))
        ]
    runs = results.runs
    environment = Environment(loader=PackageLoader("feduq.report", "."), autoescape=True, undefined=StrictUndefined)
    repeats = len({run["seed"] for run in (*runs, *results.failures)})
    return environment.get_template("page.html").render(
        results=results,
        repeats=repeats,
        method_notes=method_notes(runs, results.config["rounds"], repeats),
        verdict=verdict(runs, results.failures),
        table=main_table(runs),
        decisions=coverage_plots.decision_table(results),
        gains=gain_table(runs),
        details=detail_tables(runs),
        plots=plots,
        gallery=gallery(results),
        groups=_groups,
    )


def _groups(table: Table) -> list[tuple[str, int]]:
    """Return the heading of each group of neighbouring columns, with the number of columns that it spans."""
    return [(group, len(list(columns))) for group, columns in groupby(table.columns, lambda column: column.group)]

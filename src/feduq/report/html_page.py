"""Rendering report.html, a single file that opens offline."""

from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from feduq.evaluation.results import Results
from feduq.report import coverage_plots, outcome_plots, score_plots, training_plots
from feduq.report.decision_curve import decision_curve, threshold_table
from feduq.report.findings import findings
from feduq.report.forest_plot import forest
from feduq.report.image_gallery import gallery
from feduq.report.part_tables import part_tables
from feduq.report.plot_style import styled
from feduq.report.tables import Table, detail_tables, gain_table, main_table, method_notes
from feduq.report.text_summary import verdict

_ENVIRONMENT = Environment(loader=PackageLoader("feduq.report", "."), autoescape=True, undefined=StrictUndefined)


def template(name: str) -> Template:
    """Return the template in the file of that name."""
    return _ENVIRONMENT.get_template(name)


_OF_THE_OUTCOME = (
    outcome_plots.predicted_against_observed,
    decision_curve,
    outcome_plots.confusion_matrix,
    outcome_plots.error_against_answered,
    outcome_plots.column_importance,
)
_OF_THE_METHODS = (
    coverage_plots.coverage,
    coverage_plots.set_sizes,
    score_plots.against_truth,
    score_plots.roc_curves,
    score_plots.histograms,
    score_plots.reliability,
    score_plots.gaussian_reliability,
    score_plots.retention,
    training_plots.traffic,
    training_plots.learning_curves,
    training_plots.class_mix,
)
# These are only for the tasks that name them among their `own_plots`.
LISTED_PLOTS = {"against_truth", "reliability", "gaussian_reliability"}


def render(results: Results) -> str:
    """Return the HTML of the report, with its tables and plots embedded."""
    with styled():
        return template("page.html").render(
            results=results,
            findings=findings(results),
            forest=forest(results),
            part_tables=part_tables(results),
            thresholds=threshold_table(results),
            outcome_plots=[plot for draw in _OF_THE_OUTCOME if (plot := draw(results))],
            methods=None if results.left_out else _of_the_methods(results),
            groups=_groups,
        )


def _of_the_methods(results: Results) -> dict[str, Any]:
    """Return the tables, plots and notes that compare the methods and their uncertainty scores."""
    runs, task = results.runs, results.task
    unlisted = LISTED_PLOTS - set(task.own_plots) | set(task.unfit_plots)
    repeats = len({run["seed"] for run in (*runs, *results.failures)})
    # Rows that stayed at their sites leave no predictions to draw.
    draws = _OF_THE_METHODS if results.by_method else [coverage_plots.coverage]
    return {
        "repeats": repeats,
        "notes": method_notes(runs, results.config["rounds"], repeats),
        "verdict": verdict(task, runs, results.failures),
        "table": (table := main_table(task, runs)),
        "losses": ", ".join(own.title for own in table.columns if own.group == "Test rows" and not own.higher),
        "decisions": coverage_plots.decision_table(results),
        "gains": gain_table(task, runs),
        "details": detail_tables(task, runs),
        "plots": [plot for draw in draws if draw.__name__ not in unlisted and (plot := draw(results))],
        "gallery": gallery(results),
    }


def _groups(table: Table) -> list[tuple[str, int]]:
    """Return the heading of each group of neighbouring columns, with the number of columns that it spans."""
    return [(group, len(list(columns))) for group, columns in groupby(table.columns, lambda column: column.group)]

"""report.html: one file that opens offline."""

from itertools import groupby

from jinja2 import Environment, PackageLoader, StrictUndefined

from feduq.evaluation.findings import Findings
from feduq.report import decisions, score_figures, training_figures
from feduq.report.canvas import styled
from feduq.report.gallery import gallery
from feduq.report.summary import methods
from feduq.report.tables import Table, detail_tables, gain_table, main_table
from feduq.report.verdict import verdict

_FIGURES = (
    decisions.coverage,
    decisions.set_sizes,
    score_figures.against_truth,
    score_figures.roc_curves,
    score_figures.histograms,
    score_figures.reliability,
    score_figures.retention,
    training_figures.traffic,
    training_figures.learning_curves,
    training_figures.class_mix,
)


def render(findings: Findings) -> str:
    with styled():
        # Rows that stayed at their sites leave no predictions to draw.
        pictures = [
            picture for draw in (_FIGURES if findings.trials else [decisions.coverage]) if (picture := draw(findings))
        ]
    runs = findings.runs
    environment = Environment(loader=PackageLoader("feduq.report", "."), autoescape=True, undefined=StrictUndefined)
    return environment.get_template("page.html").render(
        findings=findings,
        repeats=len(runs) // len(methods(runs)),
        verdict=verdict(runs),
        table=main_table(runs),
        decisions=decisions.decision_table(findings),
        gains=gain_table(runs),
        details=detail_tables(runs),
        pictures=pictures,
        gallery=gallery(findings),
        groups=_groups,
    )


def _groups(table: Table) -> list[tuple[str, int]]:
    return [(group, len(list(columns))) for group, columns in groupby(table.columns, lambda column: column.group)]

"""The forest plot: discrimination, calibration and coverage with their intervals, for each site and subgroup."""

from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feduq.calibration.confidence_intervals import wilson_interval
from feduq.evaluation.results import Results
from feduq.report.parts import Part, coverages, site_parts, subgroup_parts
from feduq.report.plot_style import Plot, plot, short
from feduq.tasks.task import Task

_MOST_SITES, _MOST_SUBGROUPS, _FEWEST_ROWS = 30, 20, 20
_MODELS: dict[str, dict[str, Any]] = {
    "federated": {"color": "#0072b2", "marker": "o"},
    "after calibrate": {"color": "#009e73", "marker": "D", "markersize": 3},
    "site alone": {"color": "#e69f00", "marker": "x"},
}

Estimate = tuple[float, Sequence[float] | None] | None  # a figure and its interval


def forest(results: Results) -> Plot | None:
    """Draw one line for all rows, and one for each subgroup and each site that has enough rows."""
    if (run := results.subject) is None:
        return None
    sites, subgroups = (
        [own for own in parts(results) if own.rows >= _FEWEST_ROWS] for parts in (site_parts, subgroup_parts)
    )
    sections = [[Part("all rows", run)], subgroups[:_MOST_SUBGROUPS], sites[:_MOST_SITES]]
    if len(parts := [part for section in sections for part in section]) == 1:
        return None
    config, task = results.subject_config, results.task
    quality, by_class = task.ranking or task.headline, config["coverage_by"] == "class" and task.conformal_groups > 1
    panels = {
        quality.upper(): (lambda own: _quality(own, quality), run[quality]),
        "predicted − observed" + ", points" * (task.sign == "%"): (lambda own: _gap(own, task), 0),
    }
    if "coverage" in run:
        title = "coverage of the worst class, %" if by_class else "coverage, %"
        panels[title] = (lambda own: _worst_coverage(own, by_class), 100 * config["coverage"])
    figure = Figure(figsize=(11, 1.0 + 0.25 * len(parts)), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True)
    for ax, (title, (estimate, reference)) in zip(axes, panels.items(), strict=True):
        for line, part in enumerate(parts):
            _draw(ax, line, estimate(part.figures), "federated" if results.left_out else None)
            for key, name, shift in (("recalibrated", "after calibrate", 0.25), ("alone", "site alone", -0.25)):
                # Calibration leaves the AUROC as it is, and a site alone is compared by its quality.
                if results.left_out and part in sites and part.figures[key] and (key == "alone") == (ax is axes[0]):
                    _draw(ax, line + shift, (own := estimate(part.figures[key])) and (own[0], None), name)
        if reference is not None:
            ax.axvline(reference, color="#222222", linestyle=":", linewidth=1)
        for end in {len(sections[0]), len(sections[0]) + len(sections[1])} - {len(parts)}:
            ax.axhline(end - 0.5, color="#c9d1dc", linewidth=1)
        ax.set_title(title)
        ax.tick_params(labeltop=len(parts) > 20)
    axes[0].set_yticks(range(len(parts)), [f"{short(part.name, 24)} ({part.rows:,})" for part in parts])
    axes[0].set_ylim(len(parts) - 0.5, -0.5)
    caption = (
        "Lines are 95% intervals, which a perfect AUROC lacks. The rows are in brackets. The dotted lines mark the "
        "figure over all rows, a mean prediction that is right, and the coverage that was asked for. "
        f"Up to {_MOST_SITES} of the "
        f"largest sites are drawn, and no site or subgroup with fewer than {_FEWEST_ROWS} rows."
    )
    return plot("By site and subgroup", caption, figure)


def _draw(ax: Axes, line: float, estimate: Estimate, name: str | None) -> None:
    if estimate:
        style: dict[str, Any] = {"markersize": 4.5} | _MODELS[name or "federated"]
        ax.plot(estimate[0], line, linestyle="", label=name, **style)
        if estimate[1]:
            ax.plot(estimate[1], [line, line], color=style["color"], linewidth=1.1)


def _quality(figures: dict[str, Any], name: str) -> Estimate:
    return None if figures[name] is None else (figures[name], figures["intervals"].get(name))


def _gap(figures: dict[str, Any], task: Task) -> Estimate:
    """Return the mean prediction minus the mean outcome. Its interval is that of the outcome, or of the intercept."""
    predicted, observed = (figures["calibration"][name] for name in ("predicted", "observed"))
    ends = [predicted - end for end in task.observed_interval(observed, figures["rows"])]
    ends = ends or [-end for end in figures["intervals"]["intercept"] or ()]
    return task.scale * (predicted - observed), [task.scale * end for end in ends]


def _worst_coverage(figures: dict[str, Any], by_class: bool) -> Estimate:
    """Return the coverage of the class that is most clearly short of rows covered, by the upper end of its interval."""
    found = [(share, wilson_interval(share, rows)) for _, share, rows in coverages(figures, by_class)]
    if not found:
        return None
    share, ends = min(found, key=lambda own: own[1][1])
    return 100 * share, [100 * end for end in ends]

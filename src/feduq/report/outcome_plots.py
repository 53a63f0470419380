"""Plots of how one run predicts the outcome. They are drawn from its figures, so they need no rows."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from feduq.evaluation.results import Results
from feduq.report.parts import Part, site_parts
from feduq.report.plot_style import Plot, colours, plot, short

_BLUE = "#0072b2"
_MOST_SITES, _MOST_COLUMNS = 5, 12


def predicted_against_observed(results: Results) -> Plot | None:
    """Plot the mean outcome against the mean prediction, in groups of rows with similar predictions."""
    if (run := results.subject) is None:
        return None
    figure, ax = _axes()
    task = results.task
    scale, unit = task.scale, task.sign and f", {task.sign}"
    sites = [site for site in site_parts(results) if len(site.figures["curves"]["calibration"]["rows"]) >= 3]
    sites = sites[:_MOST_SITES]
    for site, colour in zip(sites, list(colours(["", *(site.name for site in sites)]).values())[1:], strict=False):
        ax.plot(*_curve(site, scale), ".-", color=colour, linewidth=0.8, markersize=3, alpha=0.8, label=site.name)
    predicted, observed = _curve(Part("", run), scale)
    ax.plot(predicted, observed, "o-", color=_BLUE, markersize=4, linewidth=1.8, label="all rows" if sites else None)
    for x, y, rows in zip(predicted, observed, run["curves"]["calibration"]["rows"], strict=True):
        if ends := task.observed_interval(y / scale, rows):
            ax.plot([x, x], [scale * end for end in ends], color=_BLUE, linewidth=1)
    ax.axline((predicted[0], predicted[0]), slope=1, linestyle=":", color="#222222", linewidth=1)
    ax.set(xlabel=f"predicted {short(task.outcome_name, 40)}{unit}", ylabel=f"{task.observed_name}{unit}")
    caption = "Each dot is a group of rows with similar predictions. On the dotted line, predictions come true."
    caption += f" The {len(sites)} largest sites are drawn too." * (len(sites) > 1)
    return plot("Predicted against observed", caption, figure)


def confusion_matrix(results: Results) -> Plot | None:
    """Draw the number of rows for each true class and each answer."""
    if not (counts := np.array((results.subject or {}).get("confusion", ()))).size:
        return None
    figure, ax = _axes()
    shares, names = counts / counts.sum(1, keepdims=True).clip(min=1), [short(k, 14) for k in results.schema.classes]
    ax.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1.15)
    for (row, column), count in np.ndenumerate(counts) if len(counts) <= 12 else ():
        text = f"{count:,}" + f"\n{shares[row, column]:.0%}" * (len(counts) <= 4)
        colour = "white" if shares[row, column] > 0.6 else "#222222"
        ax.text(
            column + 0.5, row + 0.5, text, ha="center", va="center", color=colour, size=10 if len(counts) <= 4 else 7
        )
    middles = np.arange(len(names)) + 0.5
    ax.set_xticks(middles, names, rotation=90 * (sum(map(len, names)) > 40))
    ax.set_yticks(middles, names)
    ax.set(xlabel="answer", ylabel="true class", ylim=(len(names), 0))
    ax.grid(False)
    return plot("Confusion matrix", "The rows of each true class, by the answer that they got.", figure)


def error_against_answered(results: Results) -> Plot | None:
    """Plot the error of the surest answers against their share, and mark the answers that are ok."""
    if (run := results.subject) is None:
        return None
    figure, ax = _axes()
    curve, task = run["curves"]["answered"], results.task
    errors = [task.scale * task.as_error(own) for own in curve[task.headline]]
    ax.plot([100 * share for share in curve["share"]], errors, ".-", color=_BLUE)
    if (ok := run.get("status", {}).get("ok")) and ok["share"]:
        ax.plot(
            100 * ok["share"],
            task.scale * task.as_error(ok[task.headline]),
            "D",
            color="#009e73",
            clip_on=False,
            label="marked ok",
        )
    ax.set(xlabel="rows answered, %", ylabel=f"{task.error_title} among those" + (task.sign and f", {task.sign}"))
    ax.set(xlim=(0, 102), ylim=(0, None))
    caption = "The model answers for the rows that it is surest of, and hands the rest to a person."
    return plot("Error against the share answered", caption, figure)


def column_importance(results: Results) -> Plot | None:
    """Plot how much worse the predictions get when each column is shuffled."""
    columns = (results.subject or {}).get("importance", {})
    if not (rises := sorted(columns.items(), key=lambda own: -abs(own[1]))[:_MOST_COLUMNS]):
        return None
    figure, ax = _axes()
    ax.barh(range(len(rises)), [100 * rise for _, rise in rises], color=_BLUE)
    ax.set_yticks(range(len(rises)), [short(name, 22) for name, _ in rises])
    ax.invert_yaxis()
    ax.set_xlabel("rise of the loss when the column is shuffled, %")
    caption = "What the model relies on, which need not be a cause. Columns that say the same share their importance."
    caption += " A bar below 0 is a column that misleads it on these rows." * any(rise < -0.01 for _, rise in rises)
    caption += f" The {_MOST_COLUMNS} largest of {len(columns)} are drawn." * (len(columns) > _MOST_COLUMNS)
    return plot("Column importance", caption, figure)


def _axes() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    return figure, figure.subplots()


def _curve(part: Part, scale: float) -> tuple[list[float], list[float]]:
    curve = part.figures["curves"]["calibration"]
    return [scale * value for value in curve["predicted"]], [scale * value for value in curve["observed"]]

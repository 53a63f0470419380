"""The report's table and plots on prediction sets, intervals and statuses. Each is None if the results lack them."""

import numpy as np

from feduq.evaluation.results import Results
from feduq.report.plot_style import Plot, colours, panels, plot, short
from feduq.report.repeat_statistics import methods, part_names, spreads
from feduq.report.tables import Column, Table, headline, method_table, percent
from feduq.tasks.prediction import present
from feduq.tasks.presentation import amount

_MOST = 50  # classes or workers in a figure
_TITLES = {"classes": "By class", "workers": "By worker"}


def decision_table(results: Results) -> Table | None:
    """Tabulate each method's coverage, the size of its sets or intervals, and how its answers divide by status."""
    runs = results.runs
    if not any("coverage" in run for run in runs):
        return None
    group, quality = f"{results.task.region.capitalize()}s", headline(results.task)
    columns = [
        Column(group, "coverage %", ("coverage",), percent),
        Column(group, "size", ("set_size",), "{:.2f}".format),
        Column(group, "width", ("interval_width",), amount),
    ]
    for status in results.task.statuses:
        columns.append(Column(status, "share %", ("status", status, "share"), percent))
        columns.append(Column(status, quality.title, ("status", status, *quality.path), quality.show))
    columns += [Column("Marked unfamiliar, %", name, ("unfamiliar", name), percent) for name in results.unfamiliar]
    if spreads(runs, ("ece",)):
        columns += [Column("ECE", "before", ("ece_uncalibrated",)), Column("ECE", "after", ("ece",))]
    return method_table("Decisions", [run for run in runs if "coverage" in run], columns)


def coverage(results: Results) -> Plot | None:
    """Plot each method's coverage by class and by worker, against the coverage that was asked for."""
    runs = results.runs
    parts = {key: names for key in _TITLES if (names := part_names(runs, key, having="coverage"))}
    if not parts:
        return None
    figure, axes = panels(len(parts), across=1, height=2.9)
    figure.set_figwidth(11)
    shades = colours(methods(runs))
    shifts = np.linspace(-0.25, 0.25, len(shades) + 2)[1:-1]
    for ax, (key, names) in zip(axes, parts.items(), strict=True):
        figures = [spreads(runs, (key, name, "coverage")) for name in names[:_MOST]]
        for shift, (method, colour) in zip(shifts, shades.items(), strict=True):
            places = [at for at, found in enumerate(figures) if method in found]
            if places:
                values = [100 * figures[at][method].mean for at in places]
                ax.plot(np.array(places) + shift, values, "o", markersize=4, color=colour, label=method)
        ax.axhline(100 * results.config["coverage"], color="#222222", linestyle=":")
        ax.set_xticks(range(len(figures)), [short(name, 14) for name in names[:_MOST]], rotation=45, ha="right")
        ax.set(ylabel="coverage, %", title=_TITLES[key])
    caption = (
        "The dotted line is the coverage that was asked for. It is promised on average and not for each worker, "
        f"and few test rows scatter widely. At most {_MOST} of each are drawn."
    )
    return plot("Coverage", caption, figure)


def set_sizes(results: Results) -> Plot | None:
    """Plot the share of each method's prediction sets that hold no, one, two or more labels."""
    labels_per_set = {
        name: present(own.test.sets).sum(1) for name, own in results.by_method.items() if "set_size" in own.run
    }
    if not labels_per_set:
        return None
    figure, (ax,) = panels(1, height=1.3 + 0.25 * len(labels_per_set))
    shares = 100 * np.array(
        [np.bincount(size.clip(max=3), minlength=4) / len(size) for size in labels_per_set.values()]
    )
    kinds = {"empty": "#999999", "one label": "#009e73", "two": "#e69f00", "more": "#d55e00"}
    for at, (label, colour) in enumerate(kinds.items()):
        ax.barh(list(labels_per_set), shares[:, at], left=shares[:, :at].sum(1), color=colour, label=label)
    ax.invert_yaxis()
    ax.set_xlabel("test rows, %")
    caption = "A model that is right more often than the coverage asks leaves its least sure answers with an empty set."
    return plot("Set sizes", caption, figure)

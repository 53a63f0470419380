"""The decision curve of a model for two classes, and its table of figures by threshold."""

import numpy as np
from matplotlib.figure import Figure

from feduq.evaluation.results import Results
from feduq.report.plot_style import Plot, plot, short
from feduq.report.tables import Cell, Column, Table

_SHOWN = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
_TITLES = {"flagged": "rows acted on", "sensitivity": "sensitivity", "specificity": "specificity"}
_TITLES |= {"ppv": "positive predictive value", "npv": "negative predictive value"}


def decision_curve(results: Results) -> Plot | None:
    """Plot the net benefit of acting on the model's risk, beside acting on all rows and on none."""
    if not (curve := _curve(results)):
        return None
    figure = Figure(figsize=(5.6, 3.6), layout="constrained")
    ax, thresholds = figure.subplots(), 100 * np.array(curve["threshold"])
    ax.plot(thresholds, 100 * np.array(curve["net_benefit"]), color="#0072b2", linewidth=1.8, label="by the model")
    ax.plot(thresholds, 100 * np.array(curve["net_benefit_of_all"]), color="#e69f00", label="on all rows")
    ax.axhline(0, color="#222222", linestyle=":", linewidth=1, label="on none")
    top, last = 100 * max(0.01, *curve["net_benefit"]), thresholds[np.array(curve["flagged"]) > 0].max(initial=5)
    ax.set(xlim=(0, min(100, 1.1 * last)), ylim=(-0.15 * top, 1.1 * top), ylabel="net benefit per 100 rows")
    ax.set_xlabel(f"threshold: {short(results.task.outcome_name, 40)} at which one acts, %")
    caption = (
        "The cases that are found, less the needless actions, each of which costs the odds of the threshold. The model "
        "is of use at the thresholds where its line is the highest."
    )
    return plot("Decision curve", caption, figure)


def threshold_table(results: Results) -> Table | None:
    """Tabulate the figures at the round thresholds that divide the rows, and at the nearest beyond them."""
    if not (curve := _curve(results)):
        return None
    columns = [Column("", title, (name,), "{:.1%}".format) for name, title in _TITLES.items()]
    columns.append(Column("", "net benefit per 100", ("net_benefit",), lambda value: f"{100 * value:z.1f}"))
    places = [curve["threshold"].index(own) for own in _SHOWN]
    first = max([0, *(at for at, place in enumerate(places) if curve["flagged"][place] > 0.999)])
    last = min([len(places), *(at for at, place in enumerate(places) if not curve["flagged"][place])])
    rows = [
        (
            (f"{100 * curve['threshold'][at]:g}%",),
            [Cell("–" if (value := curve[own.path[0]][at]) is None else own.show(value)) for own in columns],
        )
        for at in places[first : last + 1]
    ]
    return Table(f"By threshold on the {results.task.outcome_name}", ("threshold",), columns, rows)


def _curve(results: Results) -> dict[str, list[float]]:
    return dict((results.subject or {}).get("curves", {}).get("thresholds", {}))

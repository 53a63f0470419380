"""The report of `monitor`, which is drawn from monitor.json alone, and the folder that holds both."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from feduq.atomic_write import staged
from feduq.monitoring import findings
from feduq.monitoring.findings import group_name, groups_title
from feduq.monitoring.two_sample_tests import LEAST_SIZE
from feduq.monitoring.verdict import LEVEL
from feduq.report.html_page import template
from feduq.report.plot_style import Plot, panels, plot, short, styled

_REFERENCE, _NEW, _DRIFT = "#999999", "#0072b2", "#d55e00"
_MOST_BARS, _MOST_PANELS, _MOST_VALUES, _MOST_ROWS, _MOST_GROUPS, _MOST_PERIODS = 20, 6, 6, 12, 40, 120


def sizes(result: Mapping[str, Any]) -> Plot | None:
    """Plot how far the most moved columns have moved, against the size that matters."""
    if not (columns := result["columns"][:_MOST_BARS]):
        return None
    figure, (ax,) = panels(1, height=1.0 + 0.2 * len(columns))
    figure.set_figwidth(8)
    for drift, colour, label in ((True, _DRIFT, "drift"), (False, _REFERENCE, "no drift")):
        if places := [at for at, column in enumerate(columns) if column["drift"] == drift]:
            ax.barh(places, [columns[at]["size"] for at in places], color=colour, label=label)
    ax.axvline(LEAST_SIZE, color="#222222", linestyle=":")
    ax.set_yticks(range(len(columns)), [short(column["name"]) for column in columns])
    ax.set(xlabel="size of the shift", ylim=(len(columns) - 0.4, -0.6), xlim=(0, max(0.5, ax.get_xlim()[1])))
    caption = "A size of 1 is like a mean that moved by one standard deviation. Left of the dotted line, none matters."
    return plot("Which columns moved", caption, figure)


def before_and_after(result: Mapping[str, Any]) -> Plot | None:
    """Plot the predictions and the most moved columns, in the reference and in the new rows."""
    shown = []  # each panel's title, its check, and the part of that which it draws
    if check := result["predictions"]:
        shown += [("Predicted classes", check, "label")] if "shares" in check["new"] else []
        shown += (
            [(short(check["number"][0].upper() + check["number"][1:], 40), check, "number")]
            if "number" in check
            else []
        )
    for check in result["columns"]:
        parts = check["moved"] or ["value" if check["new"].keys() & {"mean", "shares"} else "gaps"]
        shown += [(short(check["name"]), check, part) for part in parts]
    if not (shown := shown[:_MOST_PANELS]):
        return None
    figure, axes = panels(len(shown), height=2.3)
    for ax, (title, check, part) in zip(axes, shown, strict=True):
        before, after = check["reference"], check["new"]
        ax.set_title(title, color=_DRIFT if part in check["moved"] else "#222222")
        if part == "gaps":
            _shares(ax, {"empty": before["gaps"]} if before else {}, {"empty": after["gaps"]})
        elif part != "number" and "shares" in after:
            _shares(ax, before.get("shares", {}), after["shares"])
        else:
            _moments(ax, before, after)
    reference = "the training rows for a column, and the held-out rows for predictions"
    if result["reference"] == "site":
        reference = "the site's rows that calibrated the model"
    return plot("How they moved", f"The reference is {reference}. Red marks drift.", figure)


def _moments(ax: Axes, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    for place, (own, colour, label) in enumerate(((before, _REFERENCE, "reference"), (after, _NEW, "new"))):
        if own:  # a model with epsilon has no reference
            ax.errorbar(own["mean"], place, xerr=own["std"], fmt="o", capsize=4, color=colour)
            ax.barh(place, 0, left=own["mean"], color=colour, label=label)
    ax.use_sticky_edges = False
    ax.set(yticks=[], ylim=(1.7, -0.7), xlabel="mean ± standard deviation")


def _shares(ax: Axes, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    names = sorted(after, key=lambda name: -abs(after[name] - before.get(name, 0)))[:_MOST_VALUES]
    for shift, own, colour, label in ((-0.2, before, _REFERENCE, "reference"), (0.2, after, _NEW, "new")):
        if own:
            ax.barh(np.arange(len(names)) + shift, [100 * own[name] for name in names], 0.4, color=colour, label=label)
    ax.set_yticks(range(len(names)), [short(name, 24) for name in names])
    ax.set(xlabel="% of the rows", ylim=(len(names) - 0.4, -0.6))


def by_group(result: Mapping[str, Any]) -> Plot | None:
    """Plot the size of each check in each period or group. Of too many groups, the largest with drift come first."""
    ranked = sorted(enumerate(result["groups"]), key=lambda item: (not item[1]["drift"], -item[1]["rows"]))
    groups = [group for _, group in sorted(ranked[: _MOST_PERIODS if result["period"] else _MOST_GROUPS])]
    lines: dict[tuple[str, ...], list[Any]] = {
        (name,): [own[name] for own in groups] for name in ("flagged", "predictions")
    }
    columns = [{column["name"]: column for column in own["columns"]} for own in groups]
    lines |= {("", own["name"]): [found.get(own["name"]) for found in columns] for own in result["columns"]}
    if not (lines := {name: checks for name, checks in lines.items() if any(checks)}):
        return None
    names = sorted(lines, key=lambda name: (len(name), -sum(own["drift"] for own in lines[name] if own)))[:_MOST_ROWS]
    found = np.array([[own["size"] if own and own["drift"] else np.nan for own in lines[name]] for name in names])
    figure, (ax,) = panels(1, height=1.6 + 0.25 * len(names))
    figure.set_figwidth(11)
    ax.grid(False)
    ax.set_facecolor("#f1f3f6")
    mesh = ax.pcolormesh(found, cmap="OrRd", vmin=0, vmax=1, edgecolors="white", linewidth=0.8)
    figure.colorbar(mesh, label="size of the drift", extend="max", pad=0.01)
    labels = ["unfamiliar rows" if name == ("flagged",) else short(name[-1]) for name in names]
    ax.set_yticks(np.arange(len(names)) + 0.5, labels)
    ticks = np.arange(0, len(groups), -(-len(groups) // _MOST_GROUPS))
    ax.set_xticks(ticks + 0.5, [short(group_name(groups[at]), 14) for at in ticks], rotation=45, ha="right")
    ax.invert_yaxis()
    caption = "A coloured cell is drift. A grey one is none, or has too few rows to tell."
    if len(groups) < len(ranked):
        caption += f" {len(groups)} of the {len(ranked)} are drawn."
    return plot(groups_title(result), caption, figure)


def write_drift_report(path: Path, overwrite: bool, result: Mapping[str, Any]) -> None:
    """Write both files into a folder, whole or not at all."""
    with styled():
        draws = by_group, sizes, before_and_after
        plots = [plot for draw in draws if (plot := draw(result))]
    page = template("drift.html").render(result=result, plots=plots, words=findings, least_size=LEAST_SIZE, level=LEVEL)
    with staged(path, overwrite) as folder:
        (folder / "monitor.json").write_text(json.dumps(result, indent=1, allow_nan=False), encoding="utf-8")
        (folder / "report.html").write_text(page, encoding="utf-8")

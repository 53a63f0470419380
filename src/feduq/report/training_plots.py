"""Plots of the federation: its traffic, its progress and its workers. Each is None if the results lack its data."""

from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter

from feduq.evaluation.results import Results
from feduq.evaluation.training_progress import ROWS
from feduq.report.plot_style import Plot, colours, panels, plot, short
from feduq.report.repeat_statistics import spreads
from feduq.report.tables import targets

_MOST_WORKERS, _MOST_CLASSES = 100, 20


def traffic(results: Results) -> Plot | None:
    """Plot each method's quality and AUROC against the bytes that it sent, if at least two methods sent any."""
    runs = results.runs
    up, down = spreads(runs, ("bytes_up",)), spreads(runs, ("bytes_down",))
    sent = {name: up[name].mean + down[name].mean for name in up if up[name].mean}
    if len(sent) < 2:
        return None
    path, title = next(iter(targets(results.task, runs).items()))
    shown = {
        results.task.headline_title: (results.task.headline,),
        f"{short(title, 36)}, AUROC": (*path, "entropy", "auroc"),
    }
    figure, axes = panels(len(shown))
    for ax, (label, keys) in zip(axes, shown.items(), strict=True):
        figures = spreads(runs, keys)
        for (name, colour), marker in zip(colours(results.by_method).items(), cycle("osD^vPX<>ph*")):
            if name in sent and name in figures:
                value = figures[name]
                ax.errorbar(sent[name], value.mean, value.std, fmt=marker, color=colour, alpha=0.85, label=name)
        if "pooled" in figures:
            ax.axhline(figures["pooled"].mean, color="#222222", linestyle=":", label="pooled")
        ax.set(xscale="log", xlabel="bytes up and down", ylabel=label)
        ax.set_xlim(min(sent.values()) / 3.2, max(sent.values()) * 3.2)
        ax.xaxis.set(major_formatter=EngFormatter("B"), minor_formatter=NullFormatter())
    return plot("Quality against bytes", "The mean over all repeats, with bars of one standard deviation.", figure)


def learning_curves(results: Results) -> Plot | None:
    """Plot the training loss and the test quality by round. Private training has no loss to show."""
    if not results.training:
        return None
    private = "epsilon" in results.config  # its workers tell no loss
    figure, axes = panels(1 if private else 2)
    left, right = axes[0], axes[-1]
    colour = colours(results.by_method)
    for run in results.training:
        style: dict[str, Any] = {"color": colour.get(run.name, "#777777"), "label": run.name}
        if not private:
            left.plot(range(1, len(run.losses) + 1), run.losses, marker="." if len(run.losses) < 30 else "", **style)
        right.plot(list(run.curve), list(run.curve.values()), marker=".", **style)
    left.set(xlabel="round", ylabel="training loss at the workers")
    right.set(xlabel="round", ylabel=f"test {results.task.headline_title} of the first member")
    for ax in (left, right):
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    caption = (
        f"Methods that build on global share its curve. The test figure is of one member, on at most {ROWS:,} rows."
    )
    return plot("Learning curves", caption, figure)


def class_mix(results: Results) -> Plot | None:
    """Plot each worker's rows by class, as stacked bars."""
    if not results.class_counts:
        return None
    names = list(results.class_counts)[:_MOST_WORKERS]
    counts = np.array([results.class_counts[name] for name in names])
    labels = [f"class {label}" for label in results.schema.classes]
    if len(labels) > _MOST_CLASSES:
        kept = np.sort(np.argsort(-counts.sum(0), kind="stable")[: _MOST_CLASSES - 1])
        counts = np.column_stack([counts[:, kept], counts.sum(1) - counts[:, kept].sum(1)])
        labels = [*(labels[place] for place in kept), "all others"]
    figure, (ax,) = panels(1, height=3.4 if len(labels) <= 10 else 4.6)
    figure.set_figwidth(11 if len(names) > 12 else 7)
    palette = matplotlib.colormaps["tab10" if len(labels) <= 10 else "tab20"]
    for place, label in enumerate(labels):
        ax.bar(range(len(names)), counts[:, place], bottom=counts[:, :place].sum(1), color=palette(place), label=label)
    step = -(-len(names) // 25)
    ax.set_xticks(range(0, len(names), step), [short(name, 16) for name in names[::step]], rotation=45, ha="right")
    ax.set_ylabel("rows")
    ax.grid(False, axis="x")
    cut = f" Only the first {_MOST_WORKERS} workers are drawn." if len(results.class_counts) > len(names) else ""
    return plot("Each worker's classes", "The more the bars differ, the harder averaging is." + cut, figure)

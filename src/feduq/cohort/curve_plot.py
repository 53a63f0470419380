"""The plot of the Kaplan–Meier curves, with the numbers at risk below it."""

from typing import Any

from matplotlib.figure import Figure

from feduq.report.plot_style import Plot, colours, plot, short, styled


def curves(figures: dict[str, Any]) -> Plot | None:
    """Draw the curves in the content of describe.json, if it has any."""
    if not (survival := figures["survival"]):
        return None
    parts = [("All", survival["all"], "#222222")]
    parts += [(name, survival["sites"][name], colour) for name, colour in colours(survival["sites"]).items()]
    ticks, below = survival["at_risk_times"], 0.3 + 0.18 * len(parts)
    with styled():
        figure = Figure(figsize=(9.5, 4.2 + below), layout="constrained")
        ax, table = figure.subplots(2, sharex=True, height_ratios=[3.6, below])
        for line, (name, own, colour) in enumerate(parts):
            label = f" {name}"  # matplotlib leaves a label that begins with _ out of the legend
            ax.plot(
                [0, *own["times"]], [1, *own["survival"]], color=colour, label=label, linewidth=1.3 if line else 2.4
            )
            for tick, rows in zip(ticks, own["at_risk"], strict=True):
                table.text(tick, line, "–" if rows is None else f"{rows:,}", ha="center", va="center", color=colour)
        ax.set(
            xlabel=short(figures["outcome"][-1]["name"]), ylabel="share without an event", ylim=(0, 1.02), xticks=ticks
        )
        ax.tick_params(labelbottom=True)
        table.set_yticks(range(len(parts)), [short(name) for name, *_ in parts])
        table.set(ylim=(len(parts) - 0.5, -0.5), frame_on=False)
        table.set_title("Number at risk", loc="left")
        table.tick_params(length=0, labelbottom=False)
        table.grid(False)
        least = figures["min_rows"]
        caption = f"Lines join exact points that lie {least} or more events apart, while {least} or more are at risk."
        caption += " A site with too few events, or whose events are withheld, has none." * any(
            not own["times"] for _, own, _ in parts[1:]
        )
        return plot("Kaplan–Meier curves", caption, figure)

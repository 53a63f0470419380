"""The style, colours and layout that all plots share, and their embedding in the page as SVG."""

import io
import warnings
from base64 import b64encode
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "svg.fonttype": "none",  # the browser draws the text, and has fonts for every script
    "text.parse_math": False,  # a label with dollar signs is text
    "text.usetex": False,
}
_PALETTE = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31"),
    *("#d55e00", "#7b3294", "#a6b400", "#00868b", "#e7298a", "#999999"),
)


@dataclass(frozen=True)
class Plot:
    """A finished plot, ready to be placed in the page."""

    title: str
    caption: str
    source: str  # a data: URL


@contextmanager
def styled() -> Iterator[None]:
    """Apply the report's matplotlib style for the length of the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def colours(names: Iterable[str]) -> dict[str, str]:
    """Give each name a colour by its position. The baseline pooled is always black."""
    return {name: "#222222" if name == "pooled" else _PALETTE[i % len(_PALETTE)] for i, name in enumerate(names)}


def panels(count: int, across: int = 3, height: float = 3.2, **shared: Any) -> tuple[Figure, list[Axes]]:
    """Make a figure with `count` axes, at most `across` in a row, and each row `height` inches high."""
    columns, rows = min(count, across), -(-count // across)
    figure = Figure(figsize=(min(11.0, 4.4 * columns + 1.8), height * rows), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for spare in axes[count:]:
        spare.set_visible(False)
    return figure, axes[:count]


def short(text: object, most: int = 28) -> str:
    """Cut a user's text to `most` characters, and blank its control characters, for which XML has no room."""
    clean = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return clean if len(clean) <= most else clean[: most - 1] + "…"


def plot(title: str, caption: str, figure: Figure) -> Plot:
    """Finish a figure: add one legend for all its axes, and render it as SVG."""
    entries = {str(a.get_label()): a for axes in figure.axes for a in axes.get_legend_handles_labels()[0]}
    if entries:
        figure.legend(entries.values(), [short(name) for name in entries], loc="outside right upper")
    file = io.BytesIO()
    figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return Plot(title, caption, data_url("image/svg+xml", file.getvalue()))


def data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"

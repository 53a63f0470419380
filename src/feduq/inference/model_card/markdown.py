"""Markdown in which the user's own text, such as a column's name, stays text."""

import re
from collections.abc import Iterable, Sequence

# An underscore within a word means nothing. The last three patterns would become links.
_MARKUP = re.compile(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|@|:(?=//)|(?<=www)\.", re.IGNORECASE)


def text(value: object) -> str:
    """Return the value as one line of Markdown that shows as it is written. It must not begin a line."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(value))
    return _MARKUP.sub(r"\\\g<0>", line).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def quoted(value: object) -> str:
    """Return a label or a column's name as text in quotes."""
    return f'"{text(value)}"'


def bullets(items: Iterable[str]) -> str:
    """Return a list of the items that are not empty."""
    return "\n".join(f"- {item}" for item in items if item)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of cells that are Markdown already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))


def percent(share: float) -> str:
    """Return a setting such as 0.975 as a percentage, without rounding it."""
    return f"{100 * share:.10g}%"

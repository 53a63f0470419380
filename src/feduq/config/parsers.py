"""Parsers for settings. Each takes a value from Python, TOML or a flag, and raises ValueError with what it wants."""

import csv
import math
import re
from collections.abc import Callable, Iterable
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from feduq.errors import nearest

Parser = Callable[[Any], Any]


def integer(least: int, most: int = 2**62) -> Parser:
    """Make a parser for a whole number from `least` to `most`."""

    def parse(value: Any) -> int:
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
            raise ValueError(f"It must be a whole number of at least {least}.")
        if int(value) > most:
            raise ValueError(f"The limit is {most:,}.")
        return int(value)

    return parse


def number(interval: str) -> Parser:
    """Make a parser for a number in an interval that is written as in mathematics, such as "[0, 1)"."""
    low, high = (float(end) for end in interval[1:-1].split(","))
    wanted = f"{'of at least' if interval[0] == '[' else 'above'} {low:g}"
    if math.isfinite(high):
        wanted += f" and {'at most' if interval[-1] == ']' else 'below'} {high:g}"

    def parse(value: Any) -> float:
        if isinstance(value, Real) and not isinstance(value, bool):
            x = float(value)
            if low < x < high or (x, interval[0]) == (low, "[") or (x, interval[-1]) == (high, "]"):
                return x
        raise ValueError(f"It must be a number {wanted}.")

    return parse


def choice(*known: str) -> Parser:
    """Make a parser for one of the known words."""

    def parse(value: Any) -> str:
        if value not in known:
            raise ValueError(nearest(str(value), known))
        return str(value)

    vars(parse)["choices"] = known  # for the keywords' types
    return parse


def switch(value: Any) -> bool:
    """Parse a value that is true or false."""
    if not isinstance(value, bool):
        raise ValueError("It must be true or false.")
    return value


def text(value: Any) -> str:
    """Parse text that is not blank."""
    if not isinstance(value, str) or not value.strip():
        raise ValueError("It must be text.")
    return value


def name_or_path(value: Any) -> str:
    """Parse a name, or a path that stays as it is written."""
    return path(value) if isinstance(value, PathLike) else text(value)


def path(value: Any) -> str:
    """Parse a path, and make it absolute."""
    return str(Path(value if isinstance(value, PathLike) else text(value)).absolute())


def words(value: Any) -> tuple[str, ...]:
    """Parse a list, or text with commas between its items. Double quotes protect a comma.

    A line break counts as a space, as it does in the name of a column.
    """
    if isinstance(value, str):
        value = [word.strip() for word in next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True))]
    return tuple(str(item) for item in value) if isinstance(value, Iterable) else (str(value),)


def widths(value: Any) -> tuple[int, ...]:
    """Parse the widths of hidden layers, such as 128,128."""
    items = words(value)
    if not items or not all(item.isdecimal() and 0 < int(item) <= 65_536 for item in items):
        raise ValueError("It must list whole numbers from 1 to 65,536, such as 128,128.")
    return tuple(int(item) for item in items)


def augmentation(value: Any) -> tuple[str, ...]:
    """Parse a list of image augmentations, such as crop:4,flip. True stands for all three, and False for none."""
    steps = ("crop", "flip", "cutout") if value is True else () if value is False else words(value)
    if not all(re.fullmatch(r"flip|(crop|cutout)(:[1-9]\d{0,3})?", step) for step in steps):
        raise ValueError("List any of crop, flip and cutout. A size in pixels is written as in crop:4 or cutout:12.")
    if len({step.partition(":")[0] for step in steps}) < len(steps):
        raise ValueError("List each of crop, flip and cutout at most once.")
    return steps


def subgroups(value: Any) -> tuple[str, ...]:
    """Parse a list of columns, each with its cut points if it has any, such as SEX,AGE:65:80."""
    entries = tuple(entry for entry in words(value) if entry)
    for column, cuts in map(column_and_cuts, entries):
        if not column.strip() or list(cuts) != sorted(set(cuts)):
            raise ValueError("List columns. Cut points follow a column in rising order, as in SEX,AGE:65:80.")
    return entries


def column_and_cuts(entry: str) -> tuple[str, tuple[float, ...]]:
    """Split an entry of `subgroups` into the column's name and the numbers after it."""
    cuts = re.search(r"(:\s*[+-]?(\d+\.?\d*|\.\d+)\s*)*$", entry)
    assert cuts is not None
    return entry[: cuts.start()], tuple(map(float, cuts[0].split(":")[1:]))


def partition(value: Any) -> str:
    """Parse the way in which rows are dealt out to workers: iid, dirichlet:0.3 or classes:2."""
    kind, _, amount = text(value).partition(":")
    try:
        valid = {
            "iid": lambda: not amount,
            "dirichlet": lambda: 0 < float(amount) < math.inf,
            "classes": lambda: int(amount) > 0,
        }[kind]()
    except (KeyError, ValueError):
        valid = False
    if not valid:
        raise ValueError("Write iid, dirichlet:0.3 (any number above 0) or classes:2 (classes a worker).")
    return str(value)

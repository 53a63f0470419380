"""One input column of a table: what a model knows of it, how its cells are read, and which of them are novel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from feduq.data.codes import known_spelling
from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Column, Quantity
from feduq.data.tables.column_names import category, digest
from feduq.data.tables.number_and_date_parsing import spelt_time
from feduq.data.tables.table import Table

FARTHEST = 1e6  # standard deviations: absurd enough, and far from overflowing float32
OPEN = 1e300  # the end of a range that has none, since JSON has no infinity

DatePart = Literal["weekday", "month", "hour"]


@dataclass(frozen=True)
class Feature:
    """One input column of a table, with what was learnt or declared about it."""

    name: str
    kind: Literal["number", "date", "category", "text"]
    missing: bool = False  # training saw missing cells, which get an input of their own
    mean: float = 0.0
    std: float = 1.0
    categories: tuple[str, ...] = ()  # by name, or by digest where no worker had enough rows to tell it
    rare: bool = False  # training saw rarer categories, which share one input
    # These do not change the encoding, and so stay out of the repr by which a checkpoint knows a schema.
    nonnegative: bool = field(default=False, repr=False)  # training saw no number below 0
    lone_gap: bool = field(default=False, repr=False)  # just one row had a missing cell
    lone_category: bool = field(default=False, repr=False)  # just one row had a rarer category
    usual: tuple[float, ...] = field(default=(), repr=False)  # the range of most of a number's values, if it is known
    possible: tuple[tuple[float, float], ...] = field(default=(), repr=False)  # ranges of cells; none admit any
    borderline: float = field(default=0.0, repr=False)  # the share of rows that pass only since training had them
    flags_rare: bool = field(default=False, repr=False)  # so few rows had a rarer category that one counts as unseen
    declared: bool = field(default=False, repr=False)  # by a schema file, which does not say whether gaps occur
    admits_gaps: bool = field(default=False, repr=False)  # later rows often had them, whether or not they have an input
    admits_unlisted: bool = field(default=False, repr=False)  # the same for other categories than its own
    optional: bool = field(default=False, repr=False)  # a worker's table lacked it, and any that does has gaps there
    # Only `numbers = bins` gives these. Older formats had none, and so the repr lacks them too.
    edges: tuple[float, ...] = field(default=(), repr=False)  # of a number's bins
    height: float = field(default=0.0, repr=False)  # by which each bin's input rises
    limit: float = field(default=FARTHEST, repr=False)  # standard deviations at which wild values are cut off
    parts: tuple["Feature", ...] = field(default=(), repr=False)  # of a date, each of which is one more number
    part: DatePart | None = field(default=None, repr=False)  # which of those this is; the `time` has only parts
    clock: bool = field(default=False, repr=False)  # the number is the seconds of a time of day or of a duration
    # The categories that training wrote with leading zeros which their names lack: 0450 for 450, or its digest.
    with_zeros: tuple[str, ...] = field(default=(), repr=False, compare=False)
    # For `monitor`, the rounded shares of all rows that have each of a category's inputs, or a number's gap.
    shares: tuple[float, ...] = field(default=(), repr=False, compare=False)

    def __post_init__(self) -> None:
        """Raise ValueError for parts that read another column, so that a site rejects a request with them."""
        if any((own.name, own.kind, own.parts) != (self.name, "date", ()) or not own.part for own in self.parts):
            raise ValueError("a part is none of its own date")

    @property
    def width(self) -> int:
        """How many of the network's inputs the column takes."""
        return self.missing + (len(self.categories) + self.rare if self.kind == "category" else 1 + len(self.parts))

    @property
    def title(self) -> str:
        """What messages call the number that it gives."""
        return f"{self.name}'s {self.part}" if self.part else self.name

    @property
    def expects_gaps(self) -> bool:
        """Whether missing cells are known to occur."""
        return (self.missing and not self.declared) or self.admits_gaps

    @property
    def expects_unlisted(self) -> bool:
        """Whether categories other than its own are common."""
        return (self.rare and not self.flags_rare) or self.admits_unlisted

    @property
    def quantity(self) -> Quantity:
        """What its cells are read as, unless they are words."""
        return "time" if self.clock else "date" if self.kind == "date" else "number"

    @property
    def plain(self) -> "Feature":
        """The column as it is read, without anything that was learnt from its values."""
        return Feature(self.name, self.kind, clock=self.clock, optional=self.optional)

    def column_in(self, table: Table) -> Column:
        """Return its cells in a table."""
        return table.cells.column(self.name, self.optional)

    def listed(self, word: object) -> str | None:
        """Return the name or the digest by which a word is one of the categories, or None."""
        name = known_spelling(category(word), lambda own: own in self.places or digest(own) in self.places)
        return name if name in self.places else hashed if (hashed := digest(name)) in self.places else None

    @cached_property
    def places(self) -> dict[str, int]:
        """Each category's index among the column's inputs."""
        return {name: place for place, name in enumerate(self.categories)}


def cell_values(feature: Feature, table: Table) -> Array:
    """Return a column of numbers or dates, [N], with NaN for a missing cell."""
    column = feature.column_in(table)
    name = column.name
    advice = f'Correct it, pass --missing "{name}:WORD" if it means missing, or train with --ignore or --categorical.'
    return column.values(feature.quantity, table.rows, advice)


def feature_values(feature: Feature, table: Table) -> Array:
    """Return the `cell_values`, or that part of them which the feature reads."""
    values = cell_values(feature, table)
    return _date_part(values, feature.part) if feature.part else values


def _date_part(days: Array, part: DatePart) -> Array:
    """Return the weekday from Monday, the month from January or the hour of each date, counted from 0."""
    hours = np.floor(np.nan_to_num(days) * 24 + 1e-6).astype(np.int64)  # a whole hour may be a rounding error short
    if part == "month":
        values = hours.astype("datetime64[h]").astype("datetime64[M]").astype(np.int64) % 12
    else:
        values = hours % 24 if part == "hour" else (hours // 24 + 3) % 7  # day 0 was a Thursday
    return np.where(np.isnan(days), np.nan, values)


def rounded_shares(counts: Sequence[int], min_rows: int) -> tuple[float, ...]:
    """Return the shares of the counts, each rounded to a multiple of `min_rows` and to no less unless it is 0."""
    steps = [max(count > 0, round(count / min_rows)) for count in counts]
    return tuple(own / sum(steps) for own in steps)


def shown(feature: Feature | None, value: float) -> str:
    """Return a value of a number or a date as a message shows it."""
    if feature and feature.clock:
        return spelt_time(value)
    is_date = feature and feature.kind == "date" and not feature.part
    return str(np.datetime64(int(np.floor(value)), "D")) if is_date else f"{value:z.12g}"


def may_be_novel(feature: Feature, table: Table) -> bool:
    """Return whether `novel_cells` can find any. It is quick, where many workers share a file."""
    if feature.kind == "category" or feature.possible:
        return True
    return not feature.expects_gaps and feature.column_in(table).remembered(_has_gaps)


def _has_gaps(column: Column) -> bool:
    return bool(column.void.any())


def novel_cells(feature: Feature, table: Table) -> Array:
    """Return a mask [N, 3] of the rows whose missing cell, category and number are unlike any in training."""
    found = np.zeros((3, len(table)), bool)
    if feature.kind == "category":
        blank = feature.column_in(table).blank[table.rows]
        found[1] = not feature.expects_unlisted and (category_slots(feature, table, -1) < 0) & ~blank
    else:
        blank = np.isnan(values := cell_values(feature, table))
        found[2] = ~(blank | is_among(values, feature.possible))
    found[0] = blank & (not feature.expects_gaps)
    return found.T


def is_among(values: Array, spans: Sequence[tuple[float, float]]) -> Array:
    """Return a mask of the values that lie in any of the ranges, or of all if there are none."""
    inside = np.full(len(values), not spans)
    for low, high in spans:
        inside |= (low <= values) & (values <= high)
    return inside


def rounded_range(low: float, high: float, digits: int) -> tuple[float, float]:
    """Round a range to so many digits of its width. A small end stays a whole number, as many rows may have just -1."""
    digits -= 1 + math.floor(math.log10(high - low))
    low, high = (round(end, max(digits, 0) if abs(end) < 100 else digits) for end in (low, high))
    return low, high


def category_slots(feature: Feature, table: Table, rare: int) -> Index:
    """Return each row's index among the feature's own inputs, [N], or -1 for none. An unlisted category gets `rare`."""
    words, codes = feature.column_in(table).spellings
    inverse, present = pd.factorize(codes[table.rows])
    absent = feature.width - 1 if feature.missing else -1
    slots = [absent if at < 0 else feature.places.get(feature.listed(words[at]) or "", rare) for at in present.tolist()]
    return np.array(slots, np.int64)[inverse]

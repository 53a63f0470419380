"""Choosing the rows that are held out of training for calibration."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from feduq.data.labels import group_keys
from feduq.data.row_keys import Columns, mixed, row_keys
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.column_names import key
from feduq.data.tables.table import Table, groups_in
from feduq.data.times import Clock, ages_by_position, whole_blocks
from feduq.seeds import derive

THRESHOLD_SHARE = 2 / 3  # of the held-out rows; the others scale the scores
SHARE_STEP = 0.05  # of the shares that a site with a roster takes
MOST_PINNED_FOLDS = round(1 / SHARE_STEP)
ENOUGH_WORKERS = 10  # to stand for a new one
SALTS = 32  # the ways in which one seed can draw the groups' lots

Range = tuple[float, float]  # of lots, without its end


@dataclass(frozen=True)
class RowSet:
    """The rows of one use: a part of the range of lots that is held out, or all that lie outside it."""

    use: str  # for messages
    part: Range | None

    def holds(self, lots: Array, held_out: Range) -> Array:
        """Return a mask of the lots that belong to it. A row whose lot is NaN has no use."""
        start, stop = held_out
        if self.part is None:
            return (lots < start) | (lots >= stop)
        low, high = (start + (stop - start) * end if end < 1 else stop for end in self.part)
        return (lots >= low) & (lots < high)


TRAINING = RowSet("part in training", None)
HELD_OUT = RowSet("figures on held-out rows", (0, 1))
SCALING = RowSet("part in setting the scaling", (0, 1 - THRESHOLD_SHARE))
THRESHOLDS = RowSet("part in setting the thresholds", (1 - THRESHOLD_SHARE, 1))


def fold(number: int, folds: int) -> Range:
    """Return the lots that the member of that number leaves out."""
    return number / folds, (number + 1) / folds


@dataclass(frozen=True)
class Holdout:
    """The rule for holding rows out of training.

    Each unit has a lot, and is held out if that is below `share`. A row or a group draws its lot. Workers are dealt
    theirs. A time's lot is the share of the rows that are later, so the latest stretch is held out.
    """

    share: float
    seed: int
    doubt: str = ""  # why the weights may have seen those rows all the same
    top_up: bool = False  # a real site that would withhold the rows that set the thresholds holds out more, or none
    secret: bool = False  # each worker mixes a secret of its own into the seed, so nobody else knows the rows
    content: Columns | None = None  # that a row's lot follows from; with None it follows from the row's place
    by: str = "row"  # the unit; under "row", rows that were read with groups still draw together
    group: str = ""  # the column of the groups, for rows that were read without it
    salt: int = 0  # which of the `SALTS` spreads the groups evenly
    clock: Clock | None = None  # without one, a row's time is its position in its recording
    deal: dict[str, float] = field(default_factory=dict, hash=False)  # each worker's lot

    def __post_init__(self) -> None:
        """Raise ValueError for a rule that no job makes, so that a site rejects a request with it."""
        known = self.by in ("row", "group", "worker", "time") and 0 <= self.salt < SALTS
        if not (known and all(0 <= lot < 1 for lot in self.deal.values())):
            raise ValueError("the rule for holding rows out is of no known kind")

    def grouped(self, rows: Rows) -> Rows:
        """Return the rows with their groups, where a real site has read them before the group was chosen."""
        if self.group and rows.groups is None and isinstance(rows.x, Table) and key(self.group) in rows.x.cells.columns:
            return replace(rows, groups=groups_in(rows.x, self.group))
        return rows

    def has_companions(self, worker: str) -> bool:
        """Return whether the worker is held out whole and shares its lot, as under masks."""
        return self.by == "worker" and list(self.deal.values()).count(self.deal.get(worker, -1)) > 1

    @property
    def range(self) -> Range:
        return 0.0, self.share


def draw_lots(worker: str, rows: Rows, holdout: Holdout) -> Array:
    """Draw a number in [0, 1) for each row, [N]. Rows whose number is below `holdout.share` are held out.

    A group draws one number, the same at every worker. A saved model finds its held-out rows again by these numbers, so
    they use only random bits that numpy promises to keep.
    """
    if not holdout.share:
        return np.zeros(len(rows))
    if holdout.by == "worker":
        return np.full(len(rows), holdout.deal.get(worker, derive(holdout.seed, worker, "holdout") / 2.0**63))
    if (groups := holdout.grouped(rows).groups) is None:
        lots = _row_lots(worker, rows, holdout)
    else:
        keys, codes = group_keys(groups)
        lots = group_lots(keys, holdout.seed, [holdout.salt])[0, codes]
    if holdout.by != "time":
        return lots
    ages = whole_blocks(rows, holdout.clock.ages(rows) if holdout.clock else ages_by_position(rows), lots)
    return np.where(np.isnan(ages), lots, ages.clip(max=1 - 1e-9))


def _row_lots(worker: str, rows: Rows, holdout: Holdout) -> Array:
    if holdout.content is not None:
        keys = mixed(row_keys(rows, holdout.content) + np.uint64(derive(holdout.seed, "holdout")))
        return (keys >> np.uint64(11)) / 2.0**53
    return np.random.PCG64(derive(holdout.seed, worker, "holdout")).random_raw(len(rows)) / 2.0**64


def group_lots(keys: list[str], seed: int, salts: Iterable[int]) -> Array:
    """Return the lots of the groups under each salt, [salts, groups]. A salt multiplies their hashes."""
    hashes = np.array([derive(seed, "holdout", name) for name in keys], np.uint64)
    factors = np.array([derive("salt", salt) | 1 if salt else 1 for salt in salts], np.uint64)
    return np.outer(factors, hashes) % np.uint64(2**63) / 2.0**63


def fold_of(lots: Array, folds: int) -> Index:
    """Return the number of the fold that each lot lies in, [N]."""
    return np.searchsorted([fold(number, folds)[0] for number in range(1, folds)], lots, "right")


def on_grid(share: float) -> float:
    """Round a held-out share up to a multiple of `SHARE_STEP`, but to less than all rows."""
    return round(min(math.ceil(round(share / SHARE_STEP, 6)) * SHARE_STEP, 1 - SHARE_STEP), 6)


def bundled(lots: Array, classes: Index, least: int, seed: int) -> Array:
    """Return the lots [N] such that each is shared by at least `least` rows of a class, or by all that it has.

    Two ranges of lots then never differ by fewer rows. A bundle is a run of neighbours in the order of the lots, and
    takes the lot of one of its rows at random, so that any range keeps its expected number of rows. A group stays
    whole, and counts for the class of its first row.
    """
    drawn, first, unit, sizes = np.unique(lots, return_index=True, return_inverse=True, return_counts=True)
    order, result = np.argsort(classes[first], kind="stable"), drawn.copy()
    for units in np.split(order, np.flatnonzero(np.diff(classes[first][order])) + 1):
        before, start = [0, *sizes[units].cumsum().tolist()], 0  # the rows before each unit
        while start < len(units):
            stop = bisect_left(before, before[start] + least)
            if stop >= len(units) or before[-1] - before[stop] < least:
                stop = len(units)
            row = before[start] + derive(seed, "bundle", int(first[units[start]])) % (before[stop] - before[start])
            result[units[start:stop]], start = drawn[units[bisect_right(before, row) - 1]], stop
    return result[unit]

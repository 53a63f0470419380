"""A worker's description of its data: its format, column names and kind of target, with no value from any row."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.data.checksums import fingerprint
from feduq.data.codes import is_padded
from feduq.data.image_files import ImageFiles
from feduq.data.labels import Label, distinct, shared_order
from feduq.data.limits import LIMITS
from feduq.data.rows import Array, Rows
from feduq.data.tables.cells import Cells, Column
from feduq.data.tables.column_names import key, non_input_keys
from feduq.data.tables.counters import TargetFollows
from feduq.data.tables.identifiers import ROW_NUMBER, has_repeats, holds_times, identifying
from feduq.data.tables.recordings import is_age, series_columns, time_column
from feduq.data.tables.stamps import holds_days, stamps_of
from feduq.data.tables.table import Table, plain_labels
from feduq.data.tables.trends import TrendOutweighsSeason
from feduq.data.tables.unit_columns import MovingDates, numbers_a_unit, rough_count, unit_values
from feduq.data.tables.unit_evidence import MOST_WITNESSES, UnitEvidence
from feduq.encoders.fields import Field, FieldsEncoder
from feduq.encoders.registry import DERIVED_KINDS, ENCODERS, AnyEncoder, encoder_for, make_encoder
from feduq.federation.protocol import Workers
from feduq.federation.queries import Query, Statistic, WorkerData

_DTYPES = ("bool", "float16", "float32", "float64", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)))


@dataclass(frozen=True)
class InputFormat:
    """The number of a worker's rows, and the kind, shape and dtype of their encoder."""

    rows: int
    kind: str
    shape: tuple[int, ...]
    dtype: str
    resizes: bool  # the rows are image files, which can take any shape
    fields: tuple[Field, ...] = ()  # of a dict or a tuple

    def __post_init__(self) -> None:
        """Raise ValueError for a format that no worker's rows can have, so that a site's reply is rejected."""
        shaped = self.kind == "table" or (
            0 < len(self.shape) <= 8 and min(self.shape) > 0 and math.prod(self.shape) <= LIMITS["pixels"]
        )
        if (
            not (self.rows > 0 and self.kind in ENCODERS and self.dtype in _DTYPES and shaped)
            or self.kind in DERIVED_KINDS
            or (self.kind == "fields") != bool(self.fields)
        ):
            raise ValueError("the rows are of no known kind, or too large")

    @staticmethod
    def of(rows: Rows) -> "InputFormat":
        found = encoder_for(rows.x)
        fields = found.fields if isinstance(found, FieldsEncoder) else ()
        return InputFormat(len(rows), found.kind, found.shape, found.dtype, isinstance(rows.x, ImageFiles), fields)

    @property
    def encoder(self) -> AnyEncoder:
        """An encoder for rows of this format, which has learnt nothing yet."""
        return make_encoder(self.kind, self.shape, self.dtype, self.fields)


@dataclass(frozen=True)
class PublicFacts(Query[tuple[InputFormat, list[Label]]]):
    """Asks for the format of the rows and, if `classes` is set and the rows are no table, for the labels that occur."""

    public = begins_job = True

    classes: bool

    def asks_labels(self, rows: Rows) -> bool:
        return self.classes and not isinstance(rows.x, Table)

    def compute(self, worker: WorkerData) -> tuple[InputFormat, list[Label]]:
        rows, labels = worker.rows, []
        if self.asks_labels(rows):
            found, codes = distinct(rows.labels)
            if len(found) <= LIMITS["classes"] and not any(isinstance(label, float) for label in found):
                # Sorted, since in the order of the rows they would tell the first row's.
                labels = list(shared_order(compress(found, np.bincount(codes) >= worker.min_rows)))
        return InputFormat.of(rows), labels


_MOST_NUMBERED_CLASSES = 20
_MANY_TWINS = 5


@dataclass(frozen=True)
class ColumnProfile:
    """A worker's description of one column.

    The counts are of the worker's rows. What the column looks like is judged on its whole file.
    """

    name: str
    is_input: bool = False  # False for the target, the group, the worker's column and ignored ones
    filled: int = 0
    numbers: int = 0
    dates: int = 0
    declared_categorical: bool = False  # by the file's format
    identifying: str | None = None  # what it is, if it may identify a person
    repeats: bool = False  # it is an identifier that several rows share
    has_negatives: bool = False
    unit_values: int = 0  # roughly how many it has, if it may name a group or dates the rows
    tied_values: int = 0  # the same, if the rows that share a value are as alike as one person's
    numbered_units: int = 0  # the same, if it plainly numbers such units
    moving_dates: int = 0  # its `dates`, if they move on with the table's time, or others with them
    trending_dates: int = 0  # its `dates`, if the target's trend over them outweighs its season
    times: int = 0  # cells with a time of day or a duration
    followed: int = 0  # its `filled`, if it is a run of numbers along which the target changes
    ordered: int = 0  # its `filled`, if it is the time by which the rows were cut into windows
    part_of_time: int = 0  # the same, if it gives only a part of that time, as an hour does
    twin_codes: int = 0  # the worker's rows, if the column has codes that differ only in leading zeros


_COUNTS: tuple[str, ...] = ("filled", "numbers", "dates", "moving_dates", "trending_dates")
_COUNTS += ("unit_values", "tied_values", "numbered_units", "times", "followed", "ordered", "twin_codes")
_COUNTS += ("part_of_time",)


@dataclass(frozen=True)
class Profile:
    """A worker's reply to `DataProfile`."""

    format: InputFormat
    fingerprint: str  # changes with the rows
    labels: int  # the number of distinct labels
    has_words: bool  # some label is text or a boolean
    is_quantity: bool  # the labels have fractions, or are more whole numbers than a table's classes would be
    declared_categorical: bool  # the target, by the user or the file's format
    columns: dict[str, ColumnProfile]  # by key

    def filled(self, name: str) -> int:
        """Return the filled cells of a column, which the worker may lack."""
        return self.columns.get(key(name), ColumnProfile(name)).filled


@dataclass(frozen=True)
class DataProfile(Query[Profile]):
    """Asks a worker for the description of its data from which the task and the columns are chosen."""

    begins_job = True

    def compute(self, worker: WorkerData) -> Profile:
        rows, y = worker.rows, plain_labels(worker.rows)
        labels = distinct(y)[0]
        many, categorical, columns = False, False, {}
        if isinstance(table := rows.x, Table):
            many = _has_many_targets(table.cells, len(labels))
            categorical = y.dtype == object and bool(table.cells.settings.target)
            columns = column_profiles(table, worker.closed, worker.min_rows)
        return Profile(
            InputFormat.of(rows),
            fingerprint(rows),
            len(labels),
            has_words=any(isinstance(label, str | bool) for label in labels),
            is_quantity=many or any(isinstance(label, float) for label in labels),
            declared_categorical=categorical,
            columns=columns,
        )


def are_classes(rows: Rows) -> bool:
    """Whether the labels are words, or numbers that do not look like a quantity. No setting has a say in it."""
    labels = distinct(y := plain_labels(rows))[0]
    many = isinstance(rows.x, Table) and len(labels) > _MOST_NUMBERED_CLASSES
    return y.dtype == object or not (many or any(isinstance(label, float) for label in labels))


def _has_many_targets(cells: Cells, own: int) -> bool:
    """Whether the target has more values than classes would. A small worker goes by its whole file."""
    if cells.settings.target and not cells.settings.positive and own <= _MOST_NUMBERED_CLASSES:
        own = len(cells.column(cells.settings.target).words[0])
    return own > _MOST_NUMBERED_CLASSES


def moves_on(parts: Sequence[ColumnProfile]) -> bool:
    """Whether most of a column's dates move on with the time, given each worker's profile of it."""
    return 2 * sum(part.moving_dates for part in parts) > sum(part.dates for part in parts)


def is_followed(parts: Sequence[ColumnProfile]) -> bool:
    """Whether the column is mostly a run of numbers along which the target changes."""
    return 2 * sum(part.followed for part in parts) > sum(part.filled for part in parts)


def has_trend(parts: Sequence[ColumnProfile]) -> bool:
    """Whether the target's trend outweighs its season over most of a column's dates."""
    return 2 * sum(part.trending_dates for part in parts) > sum(part.dates for part in parts)


def column_profiles(table: Table, closed: Mapping[str, str], min_rows: int) -> dict[str, ColumnProfile]:
    """Describe each column of a table, by its key. Little is told of the `closed` ones."""
    columns, settings = table.cells.columns, table.cells.settings
    profiles = {name: _column(table, name, closed, min_rows) for name in columns}
    inputs = {name: columns[name] for name, own in profiles.items() if own.is_input and not own.identifying}
    dates = tuple(own for name, own in inputs.items() if 2 * profiles[name].dates > profiles[name].filled)
    time = key(settings.time or "")
    named = columns.get(time) if time not in closed else None
    moving = dates[0].remembered(MovingDates(dates, named)) if dates else ()
    target = [own for name, own in columns.items() if name == key(settings.target or "") and name not in closed]
    evidence = UnitEvidence((*target, *inputs.values())[:MOST_WITNESSES])
    for name, column in inputs.items():
        tied, numbered = (0, 0) if settings.group else column.remembered(evidence)
        own = replace(profiles[name], tied_values=tied, numbered_units=numbered)
        trends = bool(column in dates and target and column.remembered(TrendOutweighsSeason(*target)))
        profiles[name] = replace(own, moving_dates=own.dates * (column in moving), trending_dates=own.dates * trends)
    clock = time_column(table.cells, series_columns(settings), settings.time) if settings.window else None
    stamps = stamps_of(clock) if clock else None
    is_open = not any(key(part.name) in closed for part in (stamps.columns if stamps else ()))
    for name, own in profiles.items():
        if columns[name] is clock and name not in closed and is_open:
            is_part = bool(stamps and stamps.dates and not holds_days(clock))
            profiles[name] = own = replace(own, ordered=own.filled, part_of_time=own.filled * is_part)
        # Neighbours in a log are alike, so the target seems to follow any clock.
        counter = (
            bool(own.ordered and columns[name].remembered(is_age)) if settings.window else own.identifying == ROW_NUMBER
        )
        if counter and columns[name].remembered(TargetFollows(target[0] if target else None)):
            profiles[name] = replace(own, followed=own.filled)
        if name not in closed and (own.is_input or columns[name] in target):
            twins = columns[name].remembered(_TwinCodes(max(min_rows, settings.min_rows), own.is_input))
            profiles[name] = replace(profiles[name], twin_codes=len(table) * twins)
    return profiles


def _column(table: Table, name: str, closed: Mapping[str, str], min_rows: int) -> ColumnProfile:
    column, settings = table.cells.columns[name], table.cells.settings
    if name == key(table.cells.settings.text or ""):
        return ColumnProfile(column.name, filled=int((~column.blank[table.rows]).sum()))
    told = name not in closed or closed[name] == "an identifier" or numbers_a_unit(column.name)
    if name in non_input_keys(settings):  # an identifier that is ignored still tells which rows belong together
        if name == key(settings.group or ""):
            return ColumnProfile(column.name, unit_values=rough_count(len(column.words[0])) * told)
        free = numbers_a_unit(column.name) and name not in non_input_keys(replace(settings, ignore=()))
        return ColumnProfile(column.name, unit_values=column.remembered(unit_values) if free else 0)
    if name in closed:
        filled, numbers, dates = len(table), 0, 0  # counts would confirm a guess at the rows
    else:
        masks = ~column.void[table.rows], column.fits("number", table.rows), column.fits("date", table.rows)
        filled, numbers, dates = (int(np.count_nonzero(mask)) for mask in masks)
    reason = column.remembered(identifying)
    repeats = reason == "an identifier" and column.remembered(has_repeats)
    # Over too few cells, it would tell their sign.
    negatives = numbers >= min_rows and bool(column.remembered(_negatives)[table.rows].any())
    counts, declared = (filled, numbers, dates), column.declared_categorical
    values = column.remembered(unit_values) if told else 0
    own = ColumnProfile(column.name, True, *counts, declared, closed.get(name, reason), repeats, negatives, values)
    timed = name not in closed and column.remembered(holds_times)
    return replace(own, times=int(column.fits("time", table.rows).sum())) if timed else own


@dataclass(frozen=True)
class _TwinCodes:
    """Judges whether a column has codes such as 0117 and 117, with `min_rows` rows each, so that neither is a slip."""

    min_rows: int
    is_input: bool

    def __call__(self, column: Column) -> bool:
        if not column.twins:
            return False
        words, twinned = set(column.spellings[0]), sum(map(is_padded, column.twins))
        # In what may be a quantity, many such pairs only show that two files were joined.
        may_be_quantity = self.is_input or len(words) > _MOST_NUMBERED_CLASSES
        joined = may_be_quantity and twinned >= _MANY_TWINS and 2 * twinned > sum(map(is_padded, words))
        return any(map(is_padded, column.told_words(self.min_rows)[0])) and not joined


def _negatives(column: Column) -> Array:
    """Return a mask of the column's cells that hold a number below 0."""
    return (column.parsed("number").readings[0] < 0) & ~column.blank


def _with_counts(column: ColumnProfile, counts: Sequence[int], repeats: bool, negatives: bool) -> ColumnProfile:
    named: dict[str, Any] = dict(zip(_COUNTS, counts, strict=True))
    return replace(column, repeats=repeats, has_negatives=negatives, **named)


@dataclass(frozen=True)
class ColumnNames(DataProfile):
    """Asks for a worker's profile without anything that it counts."""

    public = True

    def compute(self, worker: WorkerData) -> Profile:
        profile = super().compute(worker)
        columns = {
            name: _with_counts(column, [0] * len(_COUNTS), False, False) for name, column in profile.columns.items()
        }
        return replace(profile, labels=0, is_quantity=False, columns=columns)


@dataclass(frozen=True)
class ProfileSums:
    """What `ColumnNames` leaves out."""

    quantities: int  # workers whose labels look like a quantity
    columns: Tensor  # [columns, counts + 2]: those of `_COUNTS`, and the workers with repeats and with negatives


@dataclass(frozen=True)
class ProfileCounts(Statistic[ProfileSums]):
    """Sums the counts of the workers' profiles for the columns with these keys."""

    columns: tuple[str, ...]

    def zero(self, network: None) -> ProfileSums:
        return ProfileSums(0, torch.zeros(len(self.columns), len(_COUNTS) + 2, dtype=torch.int64))

    def compute(self, worker: WorkerData) -> ProfileSums:
        profile = DataProfile().compute(worker)
        columns = (profile.columns.get(name, ColumnProfile(name)) for name in self.columns)
        counts = [[getattr(own, name) for name in (*_COUNTS, "repeats", "has_negatives")] for own in columns]
        return ProfileSums(
            int(profile.is_quantity), torch.tensor(counts, dtype=torch.int64).reshape(-1, len(_COUNTS) + 2)
        )


def shared_out(totals: Sequence[int], rows: Sequence[int]) -> Array:
    """Return whole shares of each total, [workers, totals], which follow the workers' rows and add up to it."""
    ends = np.cumsum([0, *rows])
    return np.diff(np.outer(ends, totals) // ends[-1], axis=0)


def summed_profiles(workers: Workers) -> dict[str, Profile]:
    """Return a profile for each worker, in which each sum is shared out among the workers by their rows."""
    profiles = workers.by_worker(ColumnNames())
    names = tuple(sorted({name for profile in profiles.values() for name in profile.columns}))
    sums = workers.total(ProfileCounts(names))
    for name, (*counts, repeats, negatives) in zip(names, sums.columns.tolist(), strict=True):
        holders = [profile for profile in profiles.values() if name in profile.columns]
        shares = shared_out(counts, [profile.format.rows for profile in holders]).tolist()
        for profile, own in zip(holders, shares, strict=True):
            profile.columns[name] = _with_counts(profile.columns[name], own, repeats > 0, negatives > 0)
    return {name: replace(profile, is_quantity=sums.quantities > 0) for name, profile in profiles.items()}

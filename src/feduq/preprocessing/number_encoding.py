"""Choosing the scale and the bins of a table's numbers from their distributions."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import get_args

import numpy as np

from feduq.config.settings import DataSettings
from feduq.encoders.feature import DatePart, Feature, rounded_shares
from feduq.encoders.table import TableEncoder
from feduq.federation.protocol import Workers
from feduq.preprocessing.distributions import Distribution, pooled_distributions
from feduq.preprocessing.possible_values import Caution, with_possible_values
from feduq.preprocessing.wild_values import WildValues
from feduq.statistics.moments import InputHistograms, InputMoments, pooled_moments

_MOST_BINS, _BINS_IN_ALL = 64, 2048
LARGE_TABLE = 2000  # rows; with fewer, a bend in a column's effect is mostly chance
HUGE_TABLE = 50_000
_MOST_CANDIDATES, _CANDIDATES_IN_ALL = 256, 2**15
_ROWS_FOR_A_BIN = 400
_LEAST_HEIGHT, _ROWS_FOR_FULL_HEIGHT = 0.2, 16_000
_FEW_VALUES, _ROWS_FOR_A_VALUE = 32, 100  # a column such as the hour gets an edge at each of its values
_USUAL = 0.025  # of the rows lie on either side of the usual range
_LONG_TAIL = 0.5  # the interquartile range over the standard deviation; a normal distribution has 1.35
_TAIL_BINS, _TAIL_HEIGHT = 8, 0.5  # the least for a column with a long tail, whose own value says little
_LEAST_DAYS = {"hour": 1.9, "weekday": 13, "month": 690}  # nearly two turns, so that a fold leaves no value unseen


def number_moments(columns: list[Feature], binned: bool, times: Collection[str]) -> InputMoments:
    """Return the first statistic that `infer_numbers` asks for."""
    return InputMoments(TableEncoder.with_features(_with_date_parts(columns, binned, times)))


def infer_numbers(
    workers: Workers,
    columns: list[Feature],
    rows: int,
    settings: DataSettings,
    binned: bool,
    candidates: bool,
    times: Mapping[str, bool],
    caution: Caution | None,
) -> tuple[dict[str, Feature | str], list[WildValues]]:
    """Return each column's feature or the reason to drop it, by its name, and the columns' wild values.

    `times` names the time and the dates that move on with it, and says of each whether the target has a trend over it.
    Without a `caution` any value is possible, and under `numbers = standard` the workers then send no histograms.
    `candidates` asks for many narrow bins, among which the target is to choose.
    """
    min_rows, numbers = settings.min_rows, _with_date_parts(columns, binned, times)
    encoder = TableEncoder.with_features(numbers)
    counts, means, stds = pooled_moments(workers, InputMoments(encoder))
    found = [Distribution(*np.zeros((3, 0)))] * len(numbers)
    if caution or settings.numbers != "standard":
        found = pooled_distributions(
            lambda edges: workers.total(InputHistograms(edges, encoder)), means, stds, min_rows, tails=bool(caution)
        )
    if caution:
        numbers = with_possible_values(numbers, found, caution)
    learnt, wild, bins = dict[str, Feature | str](), [], _bin_count(rows, len(numbers), candidates)
    for at, (number, distribution) in enumerate(zip(numbers, found, strict=True)):
        distribution = replace(distribution, has_codes=True)
        count = int(counts[at])  # a part of a date shares the date's input for a gap
        feature = _standardised(number, count, float(means[at]), float(stds[at]), count if number.part else rows)
        if isinstance(feature, Feature) and feature.missing:
            feature = replace(feature, shares=rounded_shares([count, rows - count], min_rows)[1:])
        if isinstance(feature, Feature) and distribution.rows:
            feature = _with_usual_range(feature, distribution.without_wild, min_rows)
            feature = _with_bins(feature, distribution, rows, bins, min_rows) if binned else feature
            wild += [] if number.part else WildValues.of(feature, distribution)
        if number.part is None:
            learnt[number.name] = feature
        elif isinstance(feature, Feature) and isinstance(date := learnt[number.name], Feature):
            learnt[number.name] = replace(date, parts=(*date.parts, feature))
    for name, date in learnt.items():
        if isinstance(date, Feature) and name in times:
            learnt[name], wild = (
                _recurring_parts(date, times[name]),
                [own for own in wild if not own.feature or own.feature.name != name],
            )
    return learnt, wild


def _recurring_parts(time: Feature, trend: bool) -> Feature | str:
    """Return the feature for those parts of a time that every fold has seen, or the reason to drop it.

    The time as such is no input, since every new row lies beyond it. A `trend` would pass for an effect of the month.
    """
    days = time.std * math.sqrt(12)  # that evenly spread rows would span
    recurring = [part for part, least in _LEAST_DAYS.items() if days >= least and not (trend and part == "month")]
    if not (parts := [own for own in time.parts if own.part in recurring]):
        return "the time"
    first = replace(parts[0], parts=tuple(parts[1:]), possible=time.possible, borderline=time.borderline)
    return replace(first, missing=time.missing, lone_gap=time.lone_gap, shares=time.shares)


def _with_date_parts(columns: list[Feature], binned: bool, times: Collection[str]) -> list[Feature]:
    """Return the columns, each date followed by its parts if the numbers are binned or it is one of the `times`."""
    parted = [own for own in columns if own.kind == "date" and (binned or own.name in times)]
    return [replace(own, part=part) for own in columns for part in (None, *get_args(DatePart) * (own in parted))]


def _bin_count(rows: int, columns: int, candidates: bool) -> int:
    """Return about how many bins each of that many numeric columns gets."""
    if candidates:
        return min(_MOST_CANDIDATES, _CANDIDATES_IN_ALL // columns)
    return min(_MOST_BINS, rows // _ROWS_FOR_A_BIN, _BINS_IN_ALL // columns) if rows >= LARGE_TABLE else 0


def _standardised(column: Feature, count: int, mean: float, std: float, rows: int) -> Feature | str:
    """Return the feature for a column of numbers or dates, or the reason to drop it."""
    varies = std > 1e-12 * abs(mean)
    if not count or not (varies or count < rows):
        return "the same in every row" if count else "too few values"
    return replace(column, missing=count < rows, mean=mean, std=std if varies else 1.0, lone_gap=count == rows - 1)


def _with_usual_range(feature: Feature, distribution: Distribution, min_rows: int) -> Feature:
    """Return the feature with the range that holds most of its values, if that has any width."""
    share = min(0.5, max(_USUAL, min_rows / distribution.rows))
    low, high = distribution.quantile(share), distribution.quantile(1 - share + 0.5 / distribution.rows)
    return replace(feature, usual=(low, high)) if low < high else feature


def _with_bins(feature: Feature, distribution: Distribution, rows: int, bins: int, min_rows: int) -> Feature:
    """Return the feature with about that many bins, and with a scale and a limit that no wild value can distort."""
    tame = distribution.without_wild
    if distribution.plausible and (moments := tame.moments())[1] > 0:
        mean, std = moments
        feature = replace(feature, mean=mean, std=std, limit=float(1 + np.abs(tame.values - mean).max() / std))
    # Low bins are learnt slowly, which keeps a model of few rows smooth.
    height = round(min(1.0, max(_LEAST_HEIGHT, rows / _ROWS_FOR_FULL_HEIGHT)), 2)
    if tame.quantile(0.75) - tame.quantile(0.25) < _LONG_TAIL * feature.std:
        bins, height = max(bins, _TAIL_BINS), max(height, _TAIL_HEIGHT)
    return replace(feature, edges=_edges(tame, bins, min_rows), height=height)


def _edges(distribution: Distribution, bins: int, min_rows: int) -> tuple[float, ...]:
    """Return the edges of about that many bins, or none where they would say no more than the number itself.

    Half are quantiles of the rows. The others are quantiles of the cells, which matter where most rows have one value.
    """
    first, last = distribution.outer_cells(min_rows)
    if bins < 2 or last - first < 2:
        return ()
    below = distribution.counts.cumsum()
    by_rows = np.searchsorted(below, np.linspace(0, distribution.rows, math.ceil(bins / 2) + 1)[1:-1])
    by_cells = np.linspace(first, last, bins // 2 + 2)[1:-1].round().astype(int)
    if last - first < _FEW_VALUES and distribution.rows >= _ROWS_FOR_A_VALUE * (last - first):
        by_cells = np.arange(first, last)
    chosen = [first]
    for cell in np.union1d(by_rows, by_cells).tolist():
        if min(below[cell] - below[chosen[-1]], below[last] - below[cell]) >= min_rows:
            chosen.append(cell)
    return tuple(distribution.values[[*chosen, last]].tolist()) if len(chosen) > 1 else ()

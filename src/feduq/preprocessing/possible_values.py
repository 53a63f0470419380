"""The values that a column of numbers can plausibly have, from its summed histogram. Any other makes a row unfamiliar.

Each tail is continued from its outermost `min_rows` rows as a power law (Weissman 1978), to where a new row is expected
only very rarely. A long tail thus gets a wide margin, and an abrupt end a narrow one. A few whole numbers are codes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from feduq.config.settings import Settings
from feduq.data.holdout import ENOUGH_WORKERS
from feduq.data.rows import Array
from feduq.data.tables.column_names import key
from feduq.data.tables.counters import calendar_ends, counts_time
from feduq.data.tables.number_and_date_parsing import DAY
from feduq.encoders.feature import OPEN, Feature, is_among
from feduq.preprocessing.distributions import TAIL_ROWS, Distribution
from feduq.statistics.counts import THIN, WITHHELD
from feduq.statistics.profiles import Profile

Span = tuple[float, float]

_AIM, _MOST = 0.1, 0.25  # of `false_alarms`: what all columns together aim at, and at most may take
_WARIER = 1000  # times fewer rows are aimed at, if that is passed
_LEAST_REACH = math.log(10)  # a bound is passed by at most one row in ten tables of this size
_LEAST_FACTOR = 1.5  # a bound lies at least that much further from the median than the outermost rows
_LEAST_MARGIN, _LEAST_STEPS = 1 / 6, 3  # and beyond them by that part of the range, and by that many whole numbers
_ABRUPT = 0.6  # of the mean density on their side of the median, which the last rows of an abrupt end have
_MOST_END = 1 / 8  # of the rows: where a tail must be measured on more, any end looks abrupt
_MOST_TAIL = 0.3  # of the rows, on which a tail is measured
_ROWS_OF_A_UNIT = 10  # that count as independent, where a column varies within units
_STRETCHES = 50  # the units that time is taken to have
_MOST_CODES, _MOST_UNCODED = 12, 0.02  # values of a column of codes, and the share of its rows that have rarer ones
_MOST_GRADES = 32  # values of a scale, which has the ends of a column of codes, but not its holes
_SMALL_COUNT = 10  # the largest median of whole numbers that are surely a count
_NEAR_ZERO = 20  # times less than the median
_NOISY = 3  # rows: fewer outside a column's range are chance, which the next column would have as well
_YEARS, _YEAR = 30, 365.25  # by which a year or a date may pass training's, and the days of one
_COUNTS_ON = 10  # times its range, by which a counter of time may
_MOST_PILES = 2  # values beyond a bound that are codes, and do not show that the column goes on there


@dataclass(frozen=True)
class Caution:
    """What decides how far beyond training's values a column's bounds lie."""

    false_alarms: float
    min_rows: int
    units: int = 0  # roughly the groups, workers or stretches of time, if new rows will be of others
    time: str = ""  # the key of the column that is the `time`

    def chance(self, columns: int) -> float:
        """Return how often a new row may lie beyond each end of one of so many columns."""
        return _AIM * self.false_alarms / (2 * columns)


def alarms_for_a_row(settings: Settings) -> float:
    """Return `false_alarms` as it counts for one line of a table, which raises an alarm in all of its windows."""
    return settings.false_alarms / (settings.window or 1)


def caution_for(settings: Settings, profiles: Mapping[str, Profile]) -> Caution:
    """Return the caution for a job, with as few units as its groups, its time or its workers may be."""
    units = len(profiles) if len(profiles) >= ENOUGH_WORKERS and not settings.partition else 0
    if group := key(settings.group or ""):  # several workers may count the groups of one file
        units = max(1, units, *(own.columns[group].unit_values for own in profiles.values() if group in own.columns))
    elif settings.time or settings.window:
        units = _STRETCHES
    units *= settings.holdout_by != "row"
    return Caution(alarms_for_a_row(settings), settings.min_rows, units, key(settings.time or ""))


def with_possible_values(numbers: Sequence[Feature], found: Sequence[Distribution], caution: Caution) -> list[Feature]:
    """Return the features with their possible values.

    If too many rows lie outside, the column with the most has its wild values admitted, and then gives up its bounds.
    If no single column is to blame, all bounds move further out.
    """
    rows = max(1, *(own.rows for own in found))
    chance, most = caution.chance(len(numbers)), _MOST * caution.false_alarms * rows
    fits = _fits(numbers, found, caution, chance, most)
    if sum(own.cost for own in fits) > max(most, _NOISY):
        fits = _fits(numbers, found, caution, chance / _WARIER, most)
    return [
        replace(number, possible=own.possible, borderline=own.borderline / rows)
        for number, own in zip(numbers, fits, strict=True)
    ]


def _fits(
    numbers: Sequence[Feature], found: Sequence[Distribution], caution: Caution, chance: float, most: float
) -> list["_Fit"]:
    """Bound each column, and relax the noisiest ones while more than `most` rows lie outside."""
    choices = [_Rule(number, caution, chance).choices(own) for number, own in zip(numbers, found, strict=True)]
    fits = [*map(next, choices)]
    while sum(costs := [own.cost for own in fits]) > most and max(costs) >= _NOISY:
        at = int(np.argmax(costs))
        fits[at] = next(choices[at])
    return fits


def with_rare_flagged(
    learnt: Mapping[str, Feature | str], totals: Mapping[str, Mapping[str, int]], rows: int, caution: Caution
) -> dict[str, Feature]:
    """Return the columns in which a category that shares the `rare` input can count as unseen, the cheapest first.

    `totals` holds the rows of each column's categories. A category of just `min_rows` rows is borderline.
    """
    costs = []
    for name, counts in totals.items():
        if isinstance(feature := learnt[name], Feature) and feature.rare:
            few = [own for entry, own in counts.items() if own <= caution.min_rows or entry in (WITHHELD, THIN)]
            costs.append((sum(few), name, few.count(caution.min_rows) * caution.min_rows, feature))
    left, result = _AIM * caution.false_alarms * rows, {}
    for cost, name, borderline, feature in sorted(costs, key=lambda own: own[:2]):
        if (left := left - cost) >= 0:
            result[name] = replace(feature, flags_rare=True, borderline=borderline / rows)
    return result


def widened(number: Feature, found: Distribution, caution: Caution, columns: int) -> Feature:
    """Return one of a model's `columns` such that it also admits what is usual among other rows.

    Each side and each hole is judged by itself. A code such as 999 opens just its own cell.
    """
    points, spans, beyond = _points(found), list(number.possible), _is_outside(number, found)
    ends = [-OPEN, *np.ravel(spans).tolist(), OPEN]
    for low, high in zip(ends[::2], ends[1::2], strict=True):
        outside = found[beyond & (low < points) & (points < high)]
        piles = outside[outside.counts >= caution.min_rows]
        if len(piles.counts) <= _MOST_PILES and outside.rows - piles.rows < caution.min_rows:
            spans += _cells(piles)
            continue
        own = next(_Rule(number, caution, caution.chance(columns)).choices(found)).possible or ((-OPEN, OPEN),)
        low = max(low, min(0.0, high)) if points[0] >= 0 else low
        spans += [(max(low, start), min(high, end)) for start, end in own if start < high and low <= end]
    return replace(number, possible=_united(spans))


def rows_outside(number: Feature, found: Distribution) -> int:
    """Return how many of the rows have none of the possible values."""
    return found[_is_outside(number, found)].rows


def _is_outside(number: Feature, found: Distribution) -> Array:
    """Return a mask of the cells with no possible value. A wide cell that holds a code is taken to have just that."""
    ends = np.ravel(number.possible)
    has_code = ((found.lows[:, None] <= ends) & (ends < found.highs[:, None])).any(1) & _is_whole(found)
    return ~(has_code | is_among(_points(found), number.possible))


@dataclass(frozen=True)
class _Fit:
    """A column's possible values, and how training's rows fare under them."""

    possible: tuple[Span, ...] = ()
    cost: int = 0  # the rows that would lie outside, had they been new
    borderline: int = 0  # those of them that lie inside, since they moved a bound


@dataclass(frozen=True)
class _Rule:
    """Finds the possible values of one column. `chance` is how often a new row may lie beyond each end."""

    number: Feature
    caution: Caution
    chance: float

    def choices(self, found: Distribution) -> Iterator[_Fit]:
        """Yield ever more lenient bounds: without the wild values, with them, and none."""
        if found.rows and not self.number.part:
            yield self._fit(found, replace(found, has_codes=True).without_wild)
            yield self._fit(found, found)
        yield _Fit()

    def _fit(self, found: Distribution, kept: Distribution) -> _Fit:
        """Return the bounds for the cells that are `kept`. Another is admitted if it is a common code such as 999."""
        common = found[(found.counts >= self.caution.min_rows) & ~np.isin(found.lows, kept.lows)]
        codes = _cells(common)
        spans, narrower = (_united([*self._spans(own), *codes]) for own in (kept, _without_outermost(kept)))
        inside, safe = (is_among(_points(found), own) for own in (spans, narrower))
        cost, borderline = int(found.counts[~(inside & safe)].sum()), int(found.counts[inside & ~safe].sum())
        return _Fit(spans, cost, borderline)

    def _spans(self, found: Distribution) -> list[Span]:
        if not found.rows:
            return [(-OPEN, OPEN)]
        values, units = _points(found), self.caution.units
        # A column with no more values than there are units may have just one in each.
        units *= 1 if len(values) <= units else _ROWS_OF_A_UNIT
        weight = max(1.0, found.rows / units) if units else 1.0
        tails = _Tails(weight, max(self.caution.min_rows, weight), self.chance, float(_is_whole(found)))
        spread = _spread_out(found, 2 * self.caution.min_rows)
        if self.number.kind == "date":
            return [tails.going_on(*spread, _YEARS * _YEAR)]
        spans = tails.spans(*spread)
        low, high, name = spans[0][0], spans[-1][1], self.number.name
        if self.number.clock:  # which may be a time of day
            return [(0.0, max(DAY, high))]
        if tails.step and 1900 <= values[0] <= values[-1] <= 2100:
            return [tails.going_on(*spread, _YEARS)]
        first, last = tails.outermost(*spread)
        low = min(low, 0.0) if values[0] < 0 else 0.0
        if tails.step and (ends := [end for end in calendar_ends(name) if end >= values[-1]]):
            whole_turn = last >= min(ends) - 1
            high = min(ends) if whole_turn or len(values) <= _MOST_CODES else max(min(ends), high)
            return [(1.0 if values[0] == 1 and values[-1] == high else low, high)]
        if key(name) == self.caution.time or (counts_time(name) and tails.stops(*spread)):
            return [(low, max(high, _rounded(last + (margin := _COUNTS_ON * (last - first)), margin)))]
        return tails.as_codes(found, spans, self.caution.min_rows)


@dataclass(frozen=True)
class _Tails:
    """The arithmetic on a column's rising values and their counts."""

    weight: float  # the rows that count as one
    few: float  # the outermost rows, on whose values no bound rests
    chance: float
    step: float  # 1 for whole numbers, and else 0

    def spans(self, values: Array, counts: Array) -> list[Span]:
        """Return the range. Without negatives it is that of the positive values, and 0 if that is common."""
        low, zeros = -self._rounded_bound(-values[::-1], counts[::-1]), counts[values == 0].sum()
        if values[0] < 0:
            return [(low, self._rounded_bound(values, counts))]
        rows, values, counts = counts.sum(), values[values > 0], counts[values > 0]
        if counts.sum() < self.few:
            return [(0.0, OPEN)]
        median, least = _at(values, counts, counts.sum() / 2), _at(values, counts, self.few)
        # In a wide, small table, some column that thins out toward 0 only happens not to have reached or passed it.
        by_chance = self._reach(rows) > _LEAST_REACH
        thins_out = zeros + counts[values <= median / 4].sum() < self.weight * 4 * self._reach(rows)
        if by_chance and thins_out and zeros < _NOISY and median > _SMALL_COUNT * self.step:
            zero = min(0.0, low)
        else:
            zero = 0.0 if zeros or (by_chance and thins_out) else min(self.step, values[0])
        floor = math.exp(-self._bound(-np.log(values)[::-1], counts[::-1], math.log1p(self.step / median), logs=True))
        floor = min(
            floor, max(low, least / 2), least - _LEAST_STEPS * self.step
        )  # far from 0, a tail is like any other
        floor = _rounded(floor, least - floor) if floor >= max(self.step, median / _NEAR_ZERO) else zero
        return [(0.0, 0.0)] * int(zeros >= self.few) + [(floor, self._rounded_bound(values, counts))]

    def outermost(self, values: Array, counts: Array) -> Span:
        """Return the values that the `few` lowest and the `few` highest rows reach."""
        few = min(self.few, counts.sum() / 2)
        return _at(values, counts, few), -_at(-values[::-1], counts[::-1], few)

    def going_on(self, values: Array, counts: Array, least: float) -> Span:
        """Return the range of a time with as much again on either side, and no less than `least`."""
        first, last = self.outermost(values, counts)
        margin = max(least, last - first) if counts.sum() >= 2 * self.few else OPEN
        return _rounded(first - margin, margin), _rounded(last + margin, margin)

    def stops(self, values: Array, counts: Array) -> bool:
        """Return whether the highest rows lie nearly as densely as all above the median."""
        rows = counts.sum()
        tail = min(TAIL_ROWS * self.few, _MOST_TAIL * rows)
        outer, inner, median = (-_at(-values[::-1], counts[::-1], min(own, rows)) for own in (self.few, tail, rows / 2))
        return bool((tail - self.few) * (outer - median) >= _ABRUPT * (rows / 2 - self.few) * (outer - inner))

    def _rounded_bound(self, values: Array, counts: Array) -> float:
        if (bound := self._bound(values, counts, self.step)) == OPEN:
            return OPEN
        outer = self.outermost(values, counts)[1]
        return _rounded(bound := max(bound, outer + _LEAST_STEPS * self.step), bound - outer)

    def _bound(self, values: Array, counts: Array, step: float, logs: bool = False) -> float:
        """Return the upper bound. A power law is a straight line if the values are `logs` already.

        Distances count from one `step` below the median, which many rows may share.
        """
        rows = counts.sum()
        tail = min(TAIL_ROWS * self.few, _MOST_TAIL * rows)
        if tail < 2 * self.few or rows - counts.max() < self.few:
            return OPEN
        outer, inner = (-_at(-values[::-1], counts[::-1], own) for own in (self.few, tail))
        width = outer - _at(values, counts, self.few)
        centre = _at(values, counts, rows / 2) - max(step, width * 1e-9)
        if inner <= centre or width <= 0:
            return OPEN
        rarer, measured = math.log(self.few / self.weight) + self._reach(rows), math.log(tail / self.few)
        straight = outer + max(_LEAST_MARGIN * width, (outer - inner) * rarer / measured)
        if tail <= _MOST_END * rows and self.stops(values, counts) and values[-1] <= straight:
            return straight
        # The exponent is raised by what so few rows leave in doubt.
        exponent = 0 if logs else math.log((outer - centre) / (inner - centre)) / measured + self.weight / tail
        factor = max(_LEAST_FACTOR, math.exp(min(50.0, exponent * rarer)))
        return min(OPEN, max(centre + factor * (outer - centre), straight))

    def _reach(self, rows: float) -> float:
        """Return the logarithm of how many times rarer a row beyond a bound is than the outermost of these."""
        return max(_LEAST_REACH, math.log(self.weight / (rows * self.chance)))

    def as_codes(self, found: Distribution, spans: list[Span], min_rows: int) -> list[Span]:
        """Return the range without the holes and the ends in which a column of codes would have had rows by now."""
        common = (found.counts >= min_rows) & _holds_whole(found)
        codes, counts, rare = found.lows[common].tolist(), found.counts[common].tolist(), found[~common]
        if not 2 <= len(codes) <= _MOST_GRADES or rare.rows > max(min_rows, _MOST_UNCODED * found.rows):
            return spans
        enough = 2 * self.weight * self._reach(found.rows)

        def is_empty(low: float, high: float, expected: float) -> bool:
            return expected >= enough and not ((low < rare.highs) & (rare.lows < high)).any()

        # Beyond the last value of a count, the rows would go on falling as they did before it.
        first, last = (min(end, end**2 / beside) for end, beside in (counts[:2], counts[:-3:-1]))
        holes = [(-OPEN, codes[0])] * is_empty(codes[0] - _LEAST_STEPS, codes[0], first)
        holes += [(codes[-1], OPEN)] * is_empty(codes[-1], codes[-1] + _LEAST_STEPS + 0.5, last)
        if len(codes) <= _MOST_CODES:
            between = zip(codes, [*codes[1:], codes[-1] + 1], map(min, counts, [*counts[1:], counts[-1]]), strict=True)
            holes += [(low, high) for low, high, expected in between if is_empty(low, high, expected)]
        for low, high in holes:
            parts = [own for start, end in spans for own in ((start, min(end, low)), (max(start, high), end))]
            spans = [(start, end) for start, end in parts if start <= end and start < OPEN and end > -OPEN]
        return spans


def _cells(found: Distribution) -> list[Span]:
    return [*zip(found.lows.tolist(), found.highs.tolist(), strict=True)]


def _at(values: Array, counts: Array, rows: float) -> float:
    """Return the value that so many rows reach, counted from the lowest."""
    return float(values[np.searchsorted(counts.cumsum(), rows)])


def _rounded(bound: float, margin: float) -> float:
    """Round a bound to two digits of itself or of its margin, whichever is finer."""
    return round(bound, 1 - math.floor(math.log10(min(margin, abs(bound) or margin)))) if margin > 0 else bound


def _holds_whole(found: Distribution) -> Array:
    """Return a mask of the narrow cells that begin at a whole number."""
    return (found.lows % 1 == 0) & (found.highs - found.lows <= 0.5)


def _is_whole(found: Distribution) -> bool:
    return bool(found.counts[~_holds_whole(found)].sum() <= found.rows / 2)


def _points(found: Distribution) -> Array:
    """Return the value that stands for each cell. That is 0 only for the zeros, which have a cell of their own."""
    return np.where(_holds_whole(found) & (_is_whole(found) | (found.highs < 1e-6)), found.lows, found.values)


def _spread_out(found: Distribution, most: int) -> tuple[Array, Array]:
    """Return values and their counts, with a value for each row of a cell that has too few to have been split.

    Such a cell can be wide, and its rows thin out with their distance from the median, as those of a long tail do.
    """
    points, sparse = _points(found), found.counts <= most
    sparse &= points != found.lows
    cells = np.repeat(np.arange(len(points)), np.where(sparse, found.counts, 1))
    share = (np.arange(len(cells)) - np.searchsorted(cells, cells) + 1) / (found.counts[cells] + 1)
    share = np.where(points[cells] > found.quantile(0.5), share / (2 - share), 2 * share / (1 + share))
    values = np.where(sparse[cells], found.lows[cells] + share * (found.highs - found.lows)[cells], points[cells])
    return values, np.where(sparse, 1, found.counts)[cells]


def _without_outermost(found: Distribution) -> Distribution:
    """Return the distribution less one row of each cell that a bound may rest on."""
    cells = np.arange(len(found.counts))
    outer = np.isin(cells, [0, int(np.argmax(_points(found) > 0)), len(cells) - 1]) | (
        len(cells) <= _MOST_CODES + _LEAST_STEPS
    )
    return replace(found, counts=found.counts - outer)[found.counts > outer]


def _united(spans: Sequence[Span]) -> tuple[Span, ...]:
    """Return the spans in rising order, with those that touch joined. There are none if they hold any value."""
    result: list[Span] = []
    for low, high in sorted(spans):
        if result and low <= result[-1][1]:
            low, high = result[-1][0], max(high, result.pop()[1])
        result.append((float(low), float(high)))
    return () if result == [(-OPEN, OPEN)] else tuple(result)

"""Finding the input columns that tell of a row's follow-up, which a new row has not had yet.

Such a column is a copy of the time, or is filled in at the event. A model that reads it looks perfect on its own rows,
and is sure and wrong on new ones. The limits are strict, so that a column which merely predicts well passes.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy

from feduq.data.follow_up import DEATH
from feduq.data.rows import Array
from feduq.data.tables.identifiers import spoken
from feduq.errors import FeduqError, listing
from feduq.tasks.task import InputColumn

FINDINGS = _TIME, _EVENT, _ENTRY = range(3)
_CHANCE = 1e-7  # below which a pattern is no accident, however many columns and sites are tried
_MOST_LEVELS, _FEWEST, _MOST_PAIRED = 30, 5, 300
_AT_THE_EVENT = re.compile(rf"{DEATH.pattern}|dead\b|\b(dod|autopsy|outcome)\b")
_AT_THE_END = re.compile(r"last (contact|seen|follow|known|alive|news|visit)|follow ?up|\b(exit|cens\w*|death|dod)\b")


def findings(times: Array, events: Array, horizon: float, columns: Sequence[InputColumn], apart: Array) -> Array:
    """Return a mask [columns, FINDINGS]. `apart` holds the places of rows that do not share one event."""
    found = np.zeros((len(columns), len(FINDINGS)), bool)
    numbers = [at for at, own in enumerate(columns) if own.kind != "category"]
    if numbers:
        found[numbers, _TIME] = _give_the_time(np.column_stack([columns[at].values for at in numbers]), times, events)
    times, events = times[apart], events[apart]
    for at, (name, kind, values) in enumerate(columns):
        values, dated = values[apart], kind == "date"
        found[at, _EVENT] = _gives_the_event(spoken(name), values, events, kind == "category")
        found[at, _TIME] |= dated and bool(_AT_THE_END.search(spoken(name))) and _rises(values, times, events)
        years = kind == "number" and np.all(np.isin(values, np.arange(1900, 2100)) | np.isnan(values))
        found[at, _ENTRY] = (dated or years) and _dates_the_entry(values, times, events, horizon)
    return found


def unfit_inputs(names: Sequence[str], found: Array) -> dict[str, str]:
    """Refuse the columns that give the outcome away, and return those that date a row's entry, with the reason."""
    told = {
        name: "how long a row was followed" if own[_TIME] else "whether a row had the event"
        for name, own in zip(names, found, strict=True)
        if own[_TIME] or own[_EVENT]
    }
    if told:
        said = listing(f'"{name}" tells {what}' for name, what in told.items())
        flags = " ".join(f'--ignore "{name}"' for name in told)
        raise FeduqError(
            f"{said}. That is known only after follow-up, so the model would be wrong on new rows. Pass {flags}."
        )
    why = "its latest rows were not followed to the horizon"
    return {name: why for name, own in zip(names, found, strict=True) if own[_ENTRY]}


def _give_the_time(x: Array, times: Array, events: Array) -> Array:
    """Return a mask of the columns of x [N, columns] that are the time in some unit, alone or less another column."""
    found = np.array([_is_the_time(own, times, events) for own in x.T])
    if found.any() or events.sum() < _FEWEST or not 1 < x.shape[1] <= _MOST_PAIRED:
        return found
    likeness = _likeness_of_differences(x[events], times[events])
    for end in np.flatnonzero(likeness.max(1) > 0.9):
        found[end] = _is_the_time(x[:, end] - x[:, likeness[end].argmax()], times, events)
    return found


def _likeness_of_differences(x: Array, times: Array) -> Array:
    """Return the correlation of x_i − x_j with the times, over the rows that have both: [columns, columns]."""
    filled = (~np.isnan(x)).astype(float)
    x, t = np.nan_to_num(x - np.nansum(x, 0) / filled.sum(0).clip(min=1)), times[:, None]
    rows = (filled.T @ filled).clip(min=1)
    mean, square, product, mean_t, square_t = (
        own.T @ filled / rows for own in (x, x**2, x * t, filled * t, filled * t**2)
    )
    variance = square + square.T - 2 * x.T @ x / rows - (mean - mean.T) ** 2
    covariance = product - product.T - (mean - mean.T) * mean_t
    spread = np.sqrt((variance * (square_t - mean_t**2)).clip(min=0))
    return np.asarray(np.divide(covariance, spread, out=np.zeros_like(spread), where=spread > 0))


def _is_the_time(values: Array, times: Array, events: Array) -> bool:
    """Whether the values order the times. A predictor may order those of events, but not those of censoring too."""
    ended, censored = (~np.isnan(values) & own for own in (events, ~events))
    rank = _rank_correlation(values[ended], times[ended])
    if not rank >= max(0.6, 3 / math.sqrt(max(1, ended.sum()))):
        return False
    agreement = _gamma(values[ended], times[ended])
    if math.isnan(_rank_correlation(values[censored], times[censored])):
        return bool(agreement >= 0.995 and ended.sum() >= 20)
    return min(agreement, _gamma(values[censored], times[censored])) >= 0.95


def _gives_the_event(name: str, values: Array, events: Array, category: bool) -> bool:
    """Whether only rows with an event have the column filled in, or have certain of its values."""
    named, filled = bool(_AT_THE_EVENT.search(name)), ~np.isnan(values)
    codes, levels = pd.factorize(values, use_na_sentinel=False)
    if not category and len(levels) > _MOST_LEVELS:
        codes = filled.astype(int)
    rows = np.bincount(codes)
    certain = ((np.bincount(codes, events) >= 0.98 * rows) & (rows >= _FEWEST))[codes]
    if _only_events(filled, events) and (named or filled[events].mean() >= 0.5):
        return True
    # A group in which all die is no fault, unless hardly anyone else does.
    return _only_events(certain, events) and (
        named or (certain[events].mean() >= 0.9 and np.mean(events[~certain]) <= 0.2)
    )


def _only_events(chosen: Array, events: Array) -> bool:
    """Whether the chosen rows have all but none that was censored, and not by chance."""
    censored, among = int((~events).sum()), int((chosen & ~events).sum())
    if not (chosen.any() and censored) or among > 0.02 * min(censored, chosen.sum()):
        return False
    return bool(scipy.stats.hypergeom.cdf(among, len(events), censored, chosen.sum()) < _CHANCE)


def _rises(dates: Array, times: Array, events: Array) -> bool:
    """Whether the dates are clearly later where follow-up was long, or where it ended without an event."""
    known = ~np.isnan(dates)
    least = max(0.2, 5 / math.sqrt(max(1, known.sum())))
    return any(_rank_correlation(dates[known], own[known]) >= least for own in (times, ~events))


def _dates_the_entry(dates: Array, times: Array, events: Array, horizon: float) -> bool:
    """Whether later rows were censored sooner, and the latest all before the horizon.

    New rows come later still, and their risk by the horizon would rest on the first weeks of a few rows.
    """
    if not (known := ~np.isnan(dates)).any():
        return False
    latest, censored = dates >= np.sort(dates[known])[-min(known.sum(), 2 * _FEWEST)], known & ~events
    if (times[latest] >= horizon).any() or not (times >= horizon).any():
        return False
    return -_rank_correlation(dates[censored], times[censored]) >= max(0.5, 4 / math.sqrt(max(1, censored.sum())))


def _rank_correlation(first: Array, second: Array) -> float:
    """Return Spearman's correlation, or NaN if the rows are too few or all alike."""
    if len(first) < _FEWEST or (first == first[0]).all() or (second == second[0]).all():
        return math.nan
    return float(np.corrcoef(scipy.stats.rankdata([first, second], axis=1))[0, 1])


def _gamma(first: Array, second: Array) -> float:
    """Return Goodman and Kruskal's gamma. It leaves ties out, so that a rounded copy has 1."""
    step = -(-len(first) // 1000)
    signs = math.prod(np.sign(own[::step, None] - own[::step]) for own in (first, second))
    return float(np.sum(signs) / max(1, np.abs(signs).sum()))

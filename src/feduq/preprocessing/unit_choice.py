"""Choosing the columns `group` and `time` from the profiles of the tables, and cutting the time into stretches."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feduq.config.settings import Settings
from feduq.data.tables.column_names import key
from feduq.data.tables.counters import counts_time
from feduq.data.tables.unit_columns import ENOUGH_VALUES, may_be_group, numbers_a_unit, time_order
from feduq.data.times import STRETCHES, Clock
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import FeduqError, listing, nearest, warn_of_data
from feduq.federation.protocol import Workers
from feduq.preprocessing.distributions import Distribution, pooled_distributions
from feduq.progress import log
from feduq.statistics.moments import InputHistograms, InputMoments, pooled_moments
from feduq.statistics.profiles import ColumnProfile, is_followed, moves_on

Tables = Collection[Mapping[str, ColumnProfile]]  # each one's columns, by key
_FEWEST = 5  # values in all of a column whose name is plain, and values for each table of any other


def unit_columns(tables: Tables, settings: Settings, inputs: Iterable[str], groups: bool = True) -> dict[str, Any]:
    """Return the settings `group` and `time` that the tables call for, and name the columns that leave a doubt.

    `inputs` must stay inputs. Without `groups` it is too late to take a group, and a likely one is refused.
    """
    kept = {*inputs, *settings.categorical, *(own.partition(":")[0] for own in settings.subgroups), settings.time or ""}
    shared = set.intersection(*map(set, tables)) - set(map(key, kept))
    dates, counters, likely, doubtful, tied = [], [], [], [], []
    for parts in ([own[name] for own in tables] for name in sorted(shared)):
        name, values = parts[0].name, sum(part.unit_values for part in parts)
        filled, numbers, dated = np.sum([(part.filled, part.numbers, part.dates) for part in parts], 0)
        alike, numbered = np.sum([(part.tied_values, part.numbered_units) for part in parts], 0).tolist()
        enough = max(ENOUGH_VALUES, _FEWEST * len(parts))  # the tables may all have the same few
        many = values >= enough
        identifier = any(part.identifying == "an identifier" for part in parts)
        if settings.window and (2 * dated > filled or any(part.ordered for part in parts)):
            counters += [name] * bool(2 * sum(part.ordered - part.part_of_time for part in parts) > filled)
        elif 2 * dated > filled and many:
            dates.append((time_order(name, moves_on(parts)), name))
        elif is_followed(parts) and counts_time(name):
            counters.append(name)
        elif any(part.times for part in parts):
            continue
        elif numbers_a_unit(name) and values >= _FEWEST:
            likely.append((0, values, name))
        elif many and may_be_group(name, identifier, 2 * numbers > filled):
            likely.append((1, values, name))
        elif numbered >= max(enough, alike / 2):
            likely.append((2, numbered, name))
        elif many and not identifier:  # an identifier gets a warning when it is dropped
            doubtful.append(name)
        elif alike >= enough:
            tied.append((-alike, name))
    chosen = {}
    if not settings.group and likely and groups:
        chosen["group"] = min(likely)[2]  # of a patient and a session, the one with fewer values holds the other
    elif not settings.group and likely:
        name = min(likely)[2]
        raise FeduqError(
            f'"{name}" seems to tell recordings apart, and no window may reach from one into the next. Pass --group '
            f'"{name}". If it does not, pass it as --categorical.'
        )
    elif not settings.group and doubtful:
        log.info(f'"{doubtful[0]}" repeats. If new rows will have other values there, pass it as --group.')
    elif not settings.group and tied:
        warn_of_data(
            f'Rows with the same "{min(tied)[1]}" are alike in other columns, as if they were of one person or thing. '
            "If new rows will be of others, pass a column that tells them apart as --group, or figures are too good."
        )
    if not settings.time and dates:
        (unnamed, alone, _), name = min(dates)
        if len(dates) == 1 or not (unnamed and alone):
            chosen["time"] = name
        else:
            names = listing(name for _, name in dates)
            log.info(f"Several columns may date a row: {names}. If new rows come later, name one with --time.")
    elif not settings.time and counters:
        chosen["time"] = counters[0]
    return chosen


def order_of(tables: Tables) -> str | None:
    """Return the column by which all the logs are put in order, if there is one."""
    first, *others = ({name: part.name for name, part in own.items() if part.ordered} for own in tables)
    return next((shown for name, shown in first.items() if all(name in own for own in others)), None)


def clock_of(tables: Tables, name: str | None) -> Clock | None:
    """Return the clock, without cuts, in the column that `time` names. A column without times is refused.

    A part of a log's time, such as its hour, is no clock that all workers share.
    """
    if not name:
        return None
    if lacking := [own for own in tables if key(name) not in own]:
        hint = nearest(name, (column.name for column in lacking[0].values()))
        hint = "Name only the date: with window, its time of day is found beside it." if "," in name else hint
        raise FeduqError(f'time names the column "{name}", which not every table has. {hint}')
    parts = [own[key(name)] for own in tables]
    if any(part.part_of_time for part in parts):
        return None
    filled, numbers, dates = np.sum([(part.filled, part.numbers, part.dates) for part in parts], 0)
    if 2 * max(numbers, dates) <= filled or not filled:
        raise FeduqError(f'time names "{name}", which holds neither dates nor numbers, or is closed at a site.')
    return Clock(parts[0].name, bool(dates >= numbers))


def with_cuts(clock: Clock, workers: Workers, min_rows: int) -> tuple[Clock, Distribution]:
    """Return the clock with cuts at the quantiles of a summed histogram, and that histogram.

    The clock has no cuts if all rows have one time.
    """
    encoder = TableEncoder.with_features([Feature(clock.column, "date" if clock.dates else "number")])
    _, mean, std = pooled_moments(workers, InputMoments(encoder))
    (found,) = pooled_distributions(lambda edges: workers.total(InputHistograms(edges, encoder)), mean, std, min_rows)
    if not (found.rows and std[0] > 1e-12 * abs(mean[0])):
        return clock, found
    first, last = found.values[list(found.outer_cells(min_rows))]
    # Rows of one time stay together, so a cell stands at the middle of its share.
    middles = (found.counts.cumsum() - found.counts / 2) / found.rows
    cuts = np.interp(np.linspace(0, 1, STRETCHES + 1), middles, found.values).clip(first, last)
    if first >= last:  # the rows are few, or nearly all have one time
        cuts = mean[0] + std[0] * np.linspace(-2, 2, STRETCHES + 1)
    return replace(clock, cuts=tuple(cuts.tolist())), found

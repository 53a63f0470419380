"""Choosing the rule by which workers hold test rows back, from what they tell of all their rows."""

from dataclasses import replace

import numpy as np

from feduq.config.settings import Settings
from feduq.data.held_back import HeldBack, group_seed
from feduq.data.holdout import Holdout
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.preprocessing.unit_choice import clock_of, with_cuts
from feduq.statistics.counts import GroupSpread
from feduq.statistics.profiles import DataProfile, Profile, summed_profiles

_UNEVEN = 0.5  # the part of `test_share` by which the share of the groups' rows may differ from it


def profiles_of(workers: Workers) -> dict[str, Profile]:
    """Return each worker's profile, in which under masks the counts are shares of the totals."""
    return summed_profiles(workers) if workers.roster else workers.by_worker(DataProfile())


def choose_held_back(workers: Workers, settings: Settings, unit: str) -> HeldBack:
    """Return the rule that holds back `test_share` of the rows, in whole units: "row", "group" or "time"."""
    profiles, units = profiles_of(workers), Holdout(settings.test_share, settings.seed, by=unit)
    if unit == "group":
        units = replace(units, group=settings.group or "")
        units = units if "pinned" in workers.remarks else replace(units, salt=_salt(workers, units))
    elif unit == "time" and (clock := clock_of([own.columns for own in profiles.values()], settings.time)):
        if not (clock := with_cuts(clock, workers, settings.min_rows)[0]).cuts:
            raise FeduqError(f'All rows have the same "{clock.column}", so time splits nothing. Set holdout_by row.')
        units = replace(units, clock=clock)
    return HeldBack(units, {name: own.format.rows for name, own in profiles.items()})


def _salt(workers: Workers, units: Holdout) -> int:
    """Return the first salt under which the groups that are held back have about their share, or else the best."""
    counts = workers.total(GroupSpread(units.group, group_seed(units.seed))).numpy()  # [salts, steps]
    below = np.pad(counts.cumsum(1), ((0, 0), (1, 0))) / np.maximum(1, counts.sum(1, keepdims=True))
    shares = np.array([np.interp(units.share, np.linspace(0, 1, len(own)), own) for own in below])
    misses = np.where((shares > 0) & (shares < 1), abs(shares / units.share - 1), np.inf)
    return int(misses.clip(min=_UNEVEN).argmin())

"""The workers' descriptions of their data under secure aggregation: names in the clear, and counts only as sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.federation.protocol import Workers
from feduq.federation.queries import Statistic, WorkerData
from feduq.statistics.data_profile import ColumnProfile, DataProfile, Profile


@dataclass(frozen=True)
class ColumnNames(DataProfile):
    """Asks for a worker's profile without anything that it counts."""

    public = True

    def compute(self, worker: WorkerData) -> Profile:
        profile = super().compute(worker)
        columns = {
            name: replace(column, filled=0, numbers=0, dates=0, repeats=False, has_negatives=False)
            for name, column in profile.columns.items()
        }
        return replace(profile, labels=0, is_quantity=False, columns=columns)


@dataclass(frozen=True)
class ProfileSums:
    """What `ColumnNames` leaves out."""

    quantities: int  # workers whose labels look like a quantity
    columns: Tensor  # [columns, 5]: filled cells, numbers, dates, and workers with repeats and with negatives


@dataclass(frozen=True)
class ProfileCounts(Statistic[ProfileSums]):
    """Sums the counts of the workers' profiles for the columns with these keys."""

    columns: tuple[str, ...]

    def zero(self, network: None) -> ProfileSums:
        return ProfileSums(0, torch.zeros(len(self.columns), 5, dtype=torch.int64))

    def compute(self, worker: WorkerData) -> ProfileSums:
        profile = DataProfile().compute(worker)
        columns = (profile.columns.get(name, ColumnProfile(name)) for name in self.columns)
        counts = [(own.filled, own.numbers, own.dates, own.repeats, own.has_negatives) for own in columns]
        return ProfileSums(int(profile.is_quantity), torch.tensor(counts, dtype=torch.int64).reshape(-1, 5))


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
        for profile, (filled, numbers, dates) in zip(holders, shares, strict=True):
            column = replace(profile.columns[name], repeats=repeats > 0, has_negatives=negatives > 0)
            profile.columns[name] = replace(column, filled=filled, numbers=numbers, dates=dates)
    return {name: replace(profile, is_quantity=sums.quantities > 0) for name, profile in profiles.items()}

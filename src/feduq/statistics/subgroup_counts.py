"""The values of the columns that name subgroups, and the rows of each class in each subgroup."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.subgroups import Subgrouping, memberships, subgroup_count
from feduq.data.labels import Label, positions
from feduq.data.tables.column_names import category
from feduq.errors import Refusal
from feduq.federation.queries import Query, Statistic, WorkerData

_MOST_VALUES = 20  # at one worker. Many different values may be people who come often.


@dataclass(frozen=True)
class SubgroupValues(Query[dict[str, list[str]]]):
    """Asks for each column's values of which the worker has at least `min_rows` rows, as its table spells them."""

    public = has_min_rows = True

    columns: tuple[str, ...]
    min_rows: int

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns

    def compute(self, worker: WorkerData) -> dict[str, list[str]]:
        table, least, result = worker.rows.x, max(self.min_rows, worker.min_rows), {}
        for name in self.columns:
            words, codes = table.cells.column(name).words
            found = Counter(str(words[code]) for code in codes[table.rows].tolist() if code >= 0)
            counts = Counter(category(word) for word in found.elements())
            if len(counts) > _MOST_VALUES:
                raise Refusal(
                    f'subgroups names "{name}", which has more than {_MOST_VALUES} values at one worker. '
                    f"For a number, give cut points, as in {name}:40:60."
                )
            result[name] = sorted(word for word in found if counts[category(word)] >= least)
        return result


@dataclass(frozen=True)
class SubgroupCounts(Statistic[Tensor]):
    """Counts the rows of each subgroup and class, [subgroups, classes or 1]. A real site gives 0 for too few."""

    subgroups: tuple[Subgrouping, ...]
    classes: tuple[Label, ...]

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.column for own in self.subgroups]

    def zero(self, network: None) -> Tensor:
        return torch.zeros(subgroup_count(self.subgroups), len(self.classes) or 1, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        rows, counts = worker.rows, self.zero(None).numpy()
        classes = positions(rows.labels, self.classes) if self.classes else np.zeros(len(rows), np.int64)
        np.add.at(counts, (memberships(self.subgroups, rows.x)[classes >= 0], classes[classes >= 0, None]), 1)
        return torch.from_numpy(np.where(counts < worker.min_rows, 0, counts))

"""What the workers find when the task looks at their input columns beside their targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.data.holdout import Holdout
from feduq.data.labels import group_keys
from feduq.data.rows import Array, Rows, parts_of
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature, category_slots, cell_values
from feduq.errors import Refusal
from feduq.federation.queries import Statistic, WorkerData
from feduq.seeds import stream
from feduq.tasks.registry import AnyTask
from feduq.tasks.task import InputColumn

_FEWEST_ROWS, _MOST_ROWS = 20, 10_000
_MOST_WORKERS = 30  # of a simulation, up to which each is judged alone too


@dataclass(frozen=True)
class InputFindings(Statistic[Tensor]):
    """Counts the workers at which `Task.judge_inputs` has each finding for each column: [columns, findings].

    A simulation also judges all its rows together, since its workers may be small.
    """

    features: tuple[Feature, ...]
    task: AnyTask
    group: str = ""

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.name for own in self.features]

    def zero(self, network: None) -> Tensor:
        return torch.zeros(len(self.features), self.task.input_findings, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        crowd, found = worker.crowd, self.zero(None)
        judged = [[*crowd.rows.values()]] * (worker.name == crowd.first)
        judged += [[worker.rows]] * (1 < len(crowd.rows) <= _MOST_WORKERS and worker.rows.dealt is None)
        for sets in judged:
            if (rows := sum(map(len, sets))) >= max(_FEWEST_ROWS, crowd.min_rows):
                found |= torch.from_numpy(self._judge([_sample(own, _MOST_ROWS / rows) for own in sets if len(own)]))
        return found

    def _judge(self, sets: list[Rows]) -> Array:
        tables = [part for own in sets for part in parts_of(own.x)]
        if not all(isinstance(own, Table) for own in tables):
            raise Refusal("It does not hold rows of a table.")
        columns = [
            InputColumn(own.name, own.kind, np.concatenate([_values(own, table) for table in tables]))
            for own in self.features
        ]
        y, groups = np.concatenate([own.labels for own in sets]), [*map(Holdout(0, 0, group=self.group).grouped, sets)]
        if keys := [group_keys(own.groups) for own in groups if own.groups is not None]:
            apart = np.unique(np.concatenate([np.array(names)[at] for names, at in keys]), return_index=True)[1]
        else:  # the rows of a log are not told apart without a group
            apart = np.arange(0 if tables[0].cells.settings.window else len(y))
        return self.task.judge_inputs(y, columns, apart)


def _sample(rows: Rows, share: float) -> Rows:
    if share >= 1:
        return rows
    return rows.take(np.sort(stream("input findings").permutation(len(rows))[: int(share * len(rows)) + 1]))


def _values(feature: Feature, table: Table) -> Array:
    """Return a column's numbers, or those of its categories, with NaN for a missing cell."""
    if feature.kind != "category":
        return cell_values(feature, table)
    return np.where(feature.column_in(table).blank[table.rows], np.nan, category_slots(feature, table, -1))

"""The subgroups within which coverage is promised, and the subgroups that each row of a table belongs to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from feduq.data.codes import known_spelling
from feduq.data.rows import Index, parts_of
from feduq.data.tables.column_names import category, key
from feduq.data.tables.table import Table
from feduq.errors import Refusal

OTHER, MISSING = "(other)", "(missing)"


@dataclass(frozen=True)
class Subgrouping:
    """One column's division of the rows: a number's by its cut points, and any other's by its values."""

    column: str
    cuts: tuple[float, ...] = ()  # a value on a cut point belongs to the subgroup above it
    values: tuple[str, ...] = ()  # all that are not among them make one more subgroup

    def __post_init__(self) -> None:
        """Raise ValueError for cut points that no setting can have, so that a site rejects a request with them."""
        if list(self.cuts) != sorted(set(self.cuts)):
            raise ValueError("the cut points do not rise")

    @property
    def names(self) -> list[str]:
        """The subgroups' names. The last is that of the rows whose cell is empty."""
        if not self.cuts:
            return [*self.values, OTHER, MISSING]
        cuts = [f"{cut:.12g}" for cut in self.cuts]
        between = [f"{low} to {high}" for low, high in pairwise(cuts)]
        return [f"below {cuts[0]}", *between, f"{cuts[-1]} and above", MISSING]

    def places(self, table: Table) -> Index:
        """Return each row's index among `names`, [N]."""
        if key(self.column) not in table.cells.columns:
            problem = f'has no column "{self.column}", which the model needs for its subgroups.'
            raise Refusal(f"{table.cells.origin} {problem}", f"It {problem}")
        column, missing = table.cells.column(self.column), len(self.names) - 1
        if self.cuts:
            values = column.values("number", table.rows, "Cut points in subgroups need numbers.")
            return np.where(np.isnan(values), missing, np.searchsorted(self.cuts, values, "right"))
        words, codes = column.spellings
        known = {category(value): place for place, value in enumerate(self.values)}
        names = (known_spelling(category(word), known.__contains__) for word in words)
        return np.array([*(known.get(name, len(self.values)) for name in names), missing])[codes[table.rows]]


def subgroup_names(subgroupings: Sequence[Subgrouping]) -> list[tuple[str, str]]:
    """Return the column and the name of every subgroup, in the order in which `memberships` numbers them."""
    return [(own.column, name) for own in subgroupings for name in own.names]


def subgroup_count(subgroupings: Sequence[Subgrouping]) -> int:
    """Return the number of subgroups. Without any, all rows are one."""
    return len(subgroup_names(subgroupings)) or 1


def memberships(subgroupings: Sequence[Subgrouping], x: Any) -> Index:
    """Return the number of each row's subgroup in each column, [N, columns], or zeros [N, 1] without subgroups."""
    if not subgroupings or not len(x):
        return np.zeros((len(x), len(subgroupings) or 1), np.int64)
    firsts = np.cumsum([0, *(len(own.names) for own in subgroupings[:-1])])
    return np.vstack([np.column_stack([own.places(part) for own in subgroupings]) for part in parts_of(x)]) + firsts

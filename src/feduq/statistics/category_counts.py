"""The categories of a table's columns. They are counted by digest, and only common ones are named."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from feduq.data.limits import check_limit
from feduq.data.tables.column_names import category, digest
from feduq.data.tables.table import Table
from feduq.errors import listing
from feduq.federation.queries import Query, Statistic, WorkerData

WITHHELD = ""  # in place of a digest: the rows of all categories that a real site holds too few of
_MOST_NAMED = 20  # values of a column in a file, up to which their names may leave


@dataclass(frozen=True)
class CategoryCounts(Statistic[dict[str, dict[str, int]]]):
    """Counts the rows of each category in each column.

    The reply is keyed by column, and then by the category's digest. With `digests` it has just those keys, and all
    other categories count as withheld.
    """

    columns: tuple[str, ...]
    digests: dict[str, list[str]] | None = None

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns

    def zero(self, network: None) -> dict[str, dict[str, int]]:
        if self.digests is None:
            return {name: {} for name in self.columns}
        return {name: dict.fromkeys([*self.digests.get(name, ()), WITHHELD], 0) for name in self.columns}

    def dense(self, ask: Callable[[Query[Any]], dict[str, Any]]) -> "CategoryCounts":
        told = ask(CategoryDigests(self.columns)).values()
        found = {name: sorted({entry for own in told for entry in own.get(name, ())}) for name in self.columns}
        return replace(self, digests=found)

    def compute(self, worker: WorkerData) -> dict[str, dict[str, int]]:
        result = self.zero(None)
        for name, counts in result.items():
            for word, count in _count_words(worker.rows.x, name).items():
                entry = digest(word)
                if count < worker.min_rows or not (self.digests is None or entry in counts):
                    entry = WITHHELD
                counts[entry] = counts.get(entry, 0) + count
        if thinned := [name for name, counts in result.items() if counts.get(WITHHELD)]:
            worker.may_share(1, f"categories of {listing(thinned)}")
        return result


@dataclass(frozen=True)
class CategoryDigests(Query[dict[str, list[str]]]):
    """Asks for the digests of each column's categories of which the worker has enough rows to share."""

    public = True

    columns: tuple[str, ...]

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns

    def compute(self, worker: WorkerData) -> dict[str, list[str]]:
        counts = {name: _count_words(worker.rows.x, name).items() for name in self.columns}
        return {name: sorted(digest(word) for word, rows in counts[name] if rows >= worker.min_rows) for name in counts}


@dataclass(frozen=True)
class CategoryNames(Query[dict[str, list[str]]]):
    """Asks for the names of each column's categories of which the worker itself has at least `min_rows` rows."""

    public = has_min_rows = True

    columns: tuple[str, ...]
    min_rows: int

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns

    def compute(self, worker: WorkerData) -> dict[str, list[str]]:
        table, least, result = worker.rows.x, max(self.min_rows, worker.min_rows), {}
        for name in self.columns:
            common = [word for word, count in _count_words(table, name).items() if count >= least]
            check_limit("categories", len(common), f'{table.cells.origin}, column "{name}",', "Pass --ignore for it.")
            # Many different words may be people who come often, whatever the column is called.
            result[name] = sorted(common) if len(table.cells.column(name).words[0]) <= _MOST_NAMED else []
        return result


def _count_words(table: Table, name: str) -> Counter[str]:
    words, codes = table.cells.column(name).words
    codes, counts = codes[table.rows], Counter[str]()
    for code, count in zip(*np.unique(codes[codes >= 0], return_counts=True), strict=True):
        counts[category(words[code])] += int(count)
    return counts

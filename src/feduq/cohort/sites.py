"""The sites of the cohort table, their summed replies, and the cells of their counts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch

from feduq.cohort.differences import chance_of_counts
from feduq.cohort.small_cells import withheld
from feduq.data.rows import Array
from feduq.federation.protocol import Workers
from feduq.federation.queries import add
from feduq.statistics.moments import InputHistograms, TargetHistogram

Entry = dict[str, Any]  # a part of describe.json
_MOST_SITES = 30


@dataclass(frozen=True)
class Sites:
    """The workers, joined into the table's sites. Under masks all are one."""

    workers: Workers
    members: dict[str, list[str]]  # by the site's name in the table
    rows: Array  # [sites]
    min_rows: int

    @staticmethod
    def of(workers: Workers, sizes: Mapping[str, int], min_rows: int) -> "Sites":
        """Join the smallest workers as far as needed, so that every site has `min_rows` rows."""
        order = sorted(sizes, key=lambda name: -sizes[name])
        apart = 0 if workers.roster else sum(sizes[name] >= min_rows for name in order[:_MOST_SITES])
        apart -= 0 < sum(sizes[name] for name in order[apart:]) < min_rows
        members = {name: [name] for name in sizes if name in order[:apart]}
        members |= {f"Other sites ({len(order) - apart})": order[apart:]} if order[apart:] else {}
        rows = np.array([sum(sizes[name] for name in own) for own in members.values()])
        return Sites(workers, members, rows, min_rows)

    def joined(self, replies: Mapping[str, Any]) -> list[Any]:
        """Return the sum of each site's replies."""
        if self.workers.roster:
            return [reduce(add, replies.values())]
        return [reduce(add, (replies[name] for name in own)) for own in self.members.values()]

    def histograms(self, statistic: InputHistograms | TargetHistogram) -> Array:
        """Return the counts [columns, parts, cells]. The parts are the sites if there are several, and then all."""
        own = torch.stack(self.joined(self.workers.by_worker(statistic)), 1).numpy()
        return np.concatenate([own, own.sum(1, keepdims=True)], 1) if len(self.rows) > 1 else own

    def by_part(self, figures: Sequence[Entry]) -> Entry:
        """Return the figures of all rows, which are the last, and those of each site."""
        return {
            "all": figures[-1],
            "sites": dict(zip(self.members, figures, strict=False)) if len(self.rows) > 1 else {},
        }

    def shares(self, levels: Sequence[str], counts: Array, filled: Array, unsure: Array | bool = False) -> Entry:
        """Return the cells of a column's `levels`, of its other values and of its gaps.

        `counts` is [levels, sites]. A site that is `unsure` has kept back its rare levels, so that its 0 is none.
        """
        table = np.vstack([counts, filled - counts.sum(0), self.rows - filled])
        hidden = withheld(table, self.min_rows)
        hidden[: len(levels), :-1] |= (counts == 0) & unsure
        among = np.vstack([np.tile(filled, (len(table) - 1, 1)), self.rows])
        chances = np.pad(chance_of_counts(table, among), ((0, 0), (0, 1)), constant_values=1)
        chances[: len(levels) + 1][(np.vstack([counts == 0, filled > 0]) & unsure).any(1)] = 1
        table, rows = np.column_stack([table, table.sum(1)]), np.append(self.rows, self.rows.sum())
        lines = []
        for values in zip(table.tolist(), hidden, chances, strict=True):
            cells = [
                {"rows": None if hide else count, "share": None if hide else count / size, "differs": chance}
                for size, count, hide, chance in zip(rows.tolist(), *values, strict=True)
            ]
            lines.append(self.by_part(cells))
        for line, lacking in zip(lines, (((counts == 0) | bool(self.workers.roster)) & unsure).any(1), strict=False):
            line["all"]["partial"] = bool(lacking)
        named = dict(zip(levels, lines, strict=False))
        return {
            "kind": "category",
            "levels": named,
            "other": lines[-2] if table[-2, -1] else None,
            "missing": lines[-1],
        }

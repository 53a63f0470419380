"""Counts of rows: by label, by category, by subgroup, and on each side of the split."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.subgroups import Subgrouping, memberships, subgroup_count
from feduq.config.settings import parse_settings
from feduq.data.codes import is_padded
from feduq.data.holdout import SALTS, SHARE_STEP, THRESHOLDS, TRAINING, Holdout, group_lots
from feduq.data.labels import Label, distinct, group_keys, plain
from feduq.data.limits import check_limit
from feduq.data.row_sketch import FEWEST_ROWS, SketchSums
from feduq.data.rows import Index
from feduq.data.tables.column_names import category, digest, key
from feduq.data.tables.table import Table
from feduq.errors import FeduqError, Refusal, listing
from feduq.federation.queries import Query, Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.tasks.registry import AnyTask


@dataclass(frozen=True)
class LabelCounts(Statistic[dict[str, int]]):
    """Counts the rows of each label. The reply's keys are the labels as JSON texts, which tell 1 from "1".

    With `labels`, the reply has just those keys.
    """

    labels: tuple[str, ...] | None = None

    def zero(self, network: None) -> dict[str, int]:
        return dict.fromkeys(self.labels or (), 0)

    def dense(self, ask: Callable[[Query[Any]], dict[str, Any]]) -> "LabelCounts":
        return LabelCounts(tuple(sorted({label for own in ask(LabelNames()).values() for label in own})))

    def compute(self, worker: WorkerData) -> dict[str, int]:
        counts = {label: count for label, count in _count_labels(worker).items() if worker.may_share(count, "labels")}
        return counts if self.labels is None else {label: counts.get(label, 0) for label in self.labels}


@dataclass(frozen=True)
class LabelNames(Query[list[str]]):
    """Asks for the labels, as JSON texts, of which the worker has enough rows to share."""

    public = True

    def compute(self, worker: WorkerData) -> list[str]:
        return sorted(label for label, count in _count_labels(worker).items() if count >= worker.min_rows)


def _count_labels(worker: WorkerData) -> dict[str, int]:
    labels, codes = distinct(worker.rows.labels)
    return dict(zip(map(json.dumps, labels), np.bincount(codes).tolist(), strict=True))


def decode_labels(counts: Mapping[str, int]) -> Counter[Label]:
    """Turn the keys of a reply to `LabelCounts` back into labels."""
    result = Counter[Label]()
    for text, count in counts.items():
        try:
            label = json.loads(text)
        except ValueError:
            label = None
        if not isinstance(label, Label) or (isinstance(label, float) and not math.isfinite(label)):
            raise FeduqError("A site sent a label that is neither a text nor a finite number in JSON.")
        result[plain(label)] += count
    return result


WITHHELD = ""  # in place of a digest: the rows of all categories that a real site holds too few of
THIN = "thin"  # the same for categories that other sites have named
_MOST_NAMED = 20  # values of a column in a file, up to which their names may leave


@dataclass(frozen=True)
class CategoryCounts(Statistic[dict[str, dict[str, int]]]):
    """Counts the rows of each category in each column.

    The reply is keyed by column, and then by the category's digest. With `digests` it has just those keys and `THIN`,
    and all other categories count as withheld.
    """

    columns: tuple[str, ...]
    digests: dict[str, list[str]] | None = field(default=None, hash=False)

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns

    def zero(self, network: None) -> dict[str, dict[str, int]]:
        if self.digests is None:
            return {name: {} for name in self.columns}
        return {name: dict.fromkeys([*self.digests.get(name, ()), WITHHELD, THIN], 0) for name in self.columns}

    def dense(self, ask: Callable[[Query[Any]], dict[str, Any]]) -> "CategoryCounts":
        if self.digests is not None:
            return self
        told = ask(CategoryDigests(self.columns)).values()
        found = {name: sorted({entry for own in told for entry in own.get(name, ())}) for name in self.columns}
        return replace(self, digests=found)

    def compute(self, worker: WorkerData) -> dict[str, dict[str, int]]:
        result = self.zero(None)
        for name, counts in result.items():
            for word, count in _count_words(worker, name).items():
                entry = digest(word)
                if self.digests is not None and entry in counts:
                    entry = entry if count >= worker.min_rows else THIN
                elif self.digests is not None or count < worker.min_rows:
                    entry = WITHHELD
                counts[entry] = counts.get(entry, 0) + count
        if thinned := [name for name, counts in result.items() if counts.get(WITHHELD) or counts.get(THIN)]:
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
        counts = {name: _count_words(worker, name).items() for name in self.columns}
        return {name: sorted(digest(word) for word, rows in counts[name] if rows >= worker.min_rows) for name in counts}


@dataclass(frozen=True)
class _CommonWords(Query[dict[str, list[str]]]):
    """A public question for the words that a worker has in at least `min_rows` rows, by column."""

    public = has_min_rows = True

    columns: tuple[str, ...]
    min_rows: int

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.columns


@dataclass(frozen=True)
class CategoryNames(_CommonWords):
    """Asks for the names of each column's categories of which the worker itself has at least `min_rows` rows.

    A code whose name lacks the leading zeros that as many rows have is also given with them, by name or by digest.
    """

    def compute(self, worker: WorkerData) -> dict[str, list[str]]:
        table, least, result = worker.rows.x, max(self.min_rows, worker.min_rows), {}
        for name in self.columns:
            common = [word for word, count in _count_words(worker, name).items() if count >= least]
            check_limit("categories", len(common), f'{table.cells.origin}, column "{name}",', "Pass --ignore for it.")
            # Many different words may be people who come often, whatever the column is called.
            named = len(table.cells.column(name, optional=True).words[0]) <= _MOST_NAMED
            padded = {word for word, count in _count_padded(table, name).items() if count >= least} - {*common}
            result[name] = sorted([*common, *padded] if named else map(digest, padded))
        return result


def _count_words(worker: WorkerData, name: str) -> Counter[str]:
    table = worker.rows.x
    return _counted(table, *table.cells.column(name, optional=True).told_words(worker.min_rows))


def _count_padded(table: Table, name: str) -> dict[str, int]:
    column = table.cells.column(name, optional=True)
    counts = _counted(table, *column.spellings) if column.padded else Counter[str]()
    return {word: count for word, count in counts.items() if is_padded(word)}


def _counted(table: Table, words: Sequence[Label], codes: Index) -> Counter[str]:
    codes, counts = codes[table.rows], Counter[str]()
    for code, count in zip(*np.unique(codes[codes >= 0], return_counts=True), strict=True):
        counts[category(words[code])] += int(count)
    return counts


_MOST_VALUES = 20  # at one worker. Many different values may be people who come often.


@dataclass(frozen=True)
class SubgroupValues(_CommonWords):
    """Asks for each column's values of which the worker has at least `min_rows` rows, as its table spells them."""

    def compute(self, worker: WorkerData) -> dict[str, list[str]]:
        table, least, result = worker.rows.x, max(self.min_rows, worker.min_rows), {}
        for name in self.columns:
            words, codes = table.cells.column(name).told_words(worker.min_rows)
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
    task: AnyTask

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.column for own in self.subgroups]

    def zero(self, network: None) -> Tensor:
        return torch.zeros(subgroup_count(self.subgroups), self.task.conformal_groups, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        rows, counts = worker.rows, self.zero(None).numpy()
        classes = self.task.class_of(self.task.encode(rows.labels)).numpy()
        np.add.at(counts, (memberships(self.subgroups, rows.x)[classes >= 0], classes[classes >= 0, None]), 1)
        return torch.from_numpy(np.where(counts < worker.min_rows, 0, counts))


_FEW_GROUPS, _STEPS = 200, round(1 / SHARE_STEP)


@dataclass(frozen=True)
class GroupSpread(Statistic[Tensor]):
    """Counts the rows in each step of the lots under each salt, [salts, steps]. Many groups spread evenly anyway."""

    column: str
    seed: int

    def zero(self, network: None) -> Tensor:
        return torch.zeros(SALTS, _STEPS, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        x, groups = worker.rows.x, Holdout(1.0, self.seed, group=self.column).grouped(worker.rows).groups
        # Anyone can compute the lots of a guessed identifier, and would find it in these counts.
        closed = isinstance(x, Table) and key(x.cells.settings.group or self.column) in worker.closed
        if closed or groups is None or len((found := group_keys(groups))[0]) > _FEW_GROUPS:
            return self.zero(None)
        sizes, steps = np.bincount(found[1]), (group_lots(found[0], self.seed, range(SALTS)) * _STEPS).astype(int)
        sizes[sizes < worker.min_rows] = 0  # differences between the salts would give a small group's size away
        return torch.from_numpy(np.stack([np.bincount(own % _STEPS, sizes, _STEPS) for own in steps]).astype(np.int64))


@dataclass(frozen=True)
class TrainingRows(Statistic[int]):
    """Counts the rows that are not held out."""

    row_set = TRAINING

    def zero(self, network: Network) -> int:
        return 0

    def compute(self, worker: WorkerData) -> int:
        return len(worker.places)


@dataclass(frozen=True)
class MemberRows(Statistic[Tensor]):
    """Counts the rows outside each of that many folds, [folds]."""

    row_set = TRAINING

    folds: int

    def __post_init__(self) -> None:
        """Refuse a number that no setting can have, so that a site rejects a request with it."""
        parse_settings({"members": self.folds})

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(self.folds, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        inside = torch.tensor([len(own.places) for own in worker.folds(self.folds)])
        return inside.sum() - inside


@dataclass(frozen=True)
class ThresholdRows(Statistic[Tensor]):
    """Counts the rows that set the thresholds, [classes], or [1] in regression.

    A group, or a worker that is held out whole, counts once in each class that it has.
    """

    row_set = THRESHOLDS

    cross: bool = False  # all rows do

    def zero(self, network: Network) -> Tensor:
        return torch.zeros(network.schema.task.conformal_groups, dtype=torch.int64)

    def compute(self, worker: WorkerData) -> Tensor:
        network, encoded = worker.get_network(), worker.get_encoded()
        places = (worker.folds(1)[0] if self.cross else worker).all_places
        places = places[network.schema.task.weights_of(encoded.targets(places)).numpy() > 0]
        classes = network.schema.task.class_of(encoded.targets(places))
        if len(places) and (units := worker.units(places)) is not None:
            classes = torch.stack([classes, torch.from_numpy(units)]).unique(dim=1)[0]
        return classes.bincount(minlength=len(self.zero(network)))


_MOST_INPUTS, _BATCH = 256, 2048


@dataclass(frozen=True)
class RowSketch(Statistic[SketchSums]):
    """Sums all rows. A process with few gives zeros. Rows that are read anew for every batch give only their lots."""

    row_set, pooled = TRAINING, True

    def zero(self, network: Network | None) -> SketchSums:
        return SketchSums.of(np.zeros(0), np.zeros((0, 0)))

    def compute(self, worker: WorkerData) -> SketchSums:
        encoded, total = worker.get_encoded(), self.zero(worker.get_network())
        if len(places := worker.folds(1)[0].all_places) < max(FEWEST_ROWS, worker.min_rows, worker.crowd.min_rows):
            return total
        lots = np.concatenate(list(encoded.lots.values()))
        for part in np.array_split(places, -(-len(places) // _BATCH)):
            x = torch.zeros(len(part), 0) if encoded.streamed else encoded.batch(part)[0].reshape(len(part), -1)
            inputs = x[:, :: 1 + x.shape[1] // _MOST_INPUTS].cpu().double().nan_to_num(0, 0, 0).numpy()
            total = add(total, SketchSums.of(lots[part], inputs))
        return total

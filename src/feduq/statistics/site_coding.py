"""Finding a site that has reversed its outcome, or that counts a column's codes from 0 where others count from 1.

The federation's model cannot show the first: it tells the sites apart, by their gaps for example, and learns both
codings. Nor can sums over rows, in which one large site outweighs several that agree. So each site casts votes, which
add up under masks, and then compares its own rows with the votes of the rest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from feduq.data.labels import group_keys
from feduq.data.rows import Array, Rows
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature, category_slots, cell_values
from feduq.federation.queries import Query, Statistic, WorkerData
from feduq.statistics.site_comparison import TARGET, Differences
from feduq.tasks.registry import AnyTask

_MOST_LEVELS = 20  # categories of a column, or classes, beyond which it takes no part
_MOST_ROWS = 2000  # of a site, over which correlations are taken. With more, the slightest would be significant.
_VOTE = 2.0  # standard errors of a correlation
_CHANCE = 0.01  # that any site is named, if the outcome has nothing to do with the columns at any of them
_WEAKEST = 0.1  # correlation, of a site's outcome with what the other sites' votes lead one to expect
_CODES = 13  # the whole numbers from 0 that may be codes
_EXPECTED = 5  # rows of a code. To have none where so many are expected has a chance of 1 in 150.


@dataclass(frozen=True)
class Votes:
    """Counts of sites, and the rows of each code. A site counts a code only if it has `min_rows` rows of it."""

    directions: Tensor  # [2, inputs, outcomes]: the sites at which an outcome rises with an input, and falls
    holders: Tensor  # [2, columns, codes]: the sites that have a code, among those that lack 0 and those that have it
    rows: Tensor  # [columns, codes]


@dataclass(frozen=True)
class CodingVotes(Statistic[Votes]):
    """Counts the sites by how their outcome goes with each column, and by their codes.

    Unlike most statistics, the sum depends on who holds which rows.
    """

    features: tuple[Feature, ...]
    task: AnyTask | None  # without it, no site votes on directions

    @property
    def reads_columns(self) -> Sequence[str]:
        return [own.name for own in self.features]

    @property
    def outcomes(self) -> int:
        """One for each class, or one for a quantity or an event."""
        count = (len(self.task.label_classes) or 1) if self.task else 0
        return count if count <= _MOST_LEVELS else 0

    def zero(self, network: None) -> Votes:
        inputs, codes = sum(map(_width, self.features)), (len(self.features), _CODES)
        shapes = (2, inputs, self.outcomes), (2, *codes), codes
        return Votes(*(torch.zeros(shape, dtype=torch.int64) for shape in shapes))

    def compute(self, worker: WorkerData) -> Votes:
        return self.votes(self.sample(worker), self.code_counts(worker.rows.x), worker.crowd.min_rows)

    def votes(self, sample: "_Sample", counts: Array, min_rows: int) -> Votes:
        errors, rows = sample.correlations * np.sqrt(sample.units - 1), np.where(counts < min_rows, 0, counts)
        holders = np.stack([(rows > 0) & (rows[:, :1] == 0), (rows > 0) & (rows[:, :1] > 0)])
        parts = np.stack([errors > _VOTE, errors < -_VOTE]), holders, rows
        return Votes(*(torch.from_numpy(own.astype(np.int64)) for own in parts))

    def sample(self, worker: WorkerData) -> "_Sample":
        """Return the inputs and the outcomes of evenly spaced rows of a worker."""
        rows = worker.rows.take(np.linspace(0, len(worker.rows) - 1, min(len(worker.rows), _MOST_ROWS)).astype(int))
        inputs = np.hstack([np.zeros((len(rows), 0)), *(_inputs(own, rows.x) for own in self.features)])
        units = len(rows) if rows.groups is None else len(set(group_keys(rows.groups)[0]))
        min_rows = worker.crowd.min_rows
        return _Sample(_scaled_ranks(inputs, min_rows), _scaled_ranks(self._outcomes(rows), min_rows), units)

    def code_counts(self, table: Table) -> Array:
        """Return the rows of each code, [columns, codes]. A column in which most cells are no codes has none."""
        counts = np.zeros((len(self.features), _CODES), np.int64)
        for at, feature in enumerate(self.features):
            column = feature.column_in(table)
            values = column.parsed("number").readings[0][table.rows][~column.void[table.rows]]
            codes = values[(values >= 0) & (values < _CODES) & (values == values.round())]
            counts[at] = np.bincount(codes.astype(int), minlength=_CODES) * (2 * len(codes) > len(values))
        return counts

    def _outcomes(self, rows: Rows) -> Array:
        if not (self.task and self.outcomes):
            return np.zeros((len(rows), 0))
        if self.task.label_classes:
            return np.asarray(self.task.truth(rows.labels)[:, None] == np.arange(self.outcomes))
        values = rows.labels.astype(float)[:, None]
        return values if self.task.labels_are == "quantities" else values > 0  # an event's time has a positive sign


@dataclass(frozen=True)
class _Sample:
    """Rows of one site, in columns of mean 0 and length 1."""

    inputs: Array  # [N, inputs]
    outcomes: Array  # [N, outcomes]
    units: int  # the rows or the groups, which are independent

    @property
    def correlations(self) -> Array:
        """Spearman's, [inputs, outcomes]."""
        return np.asarray(self.inputs.T @ self.outcomes)

    def agreement(self, signs: Array) -> float:
        """Return the correlation of the outcomes with the sums of the inputs under these weights, [inputs, outcomes].

        With several outcomes it is scaled so that chance gives it the same variance as with one (Mantel 1967).
        """
        scores = self.inputs @ signs
        variance = ((scores.T @ scores) * (self.outcomes.T @ self.outcomes)).sum()
        return float((scores * self.outcomes).sum() / np.sqrt(variance)) if variance > 1e-9 else 0.0


@dataclass(frozen=True)
class OwnCoding(Query[Differences]):
    """Gives each site the votes of all `sites`, and asks in which columns its coding differs from the rest."""

    public = True

    ballot: CodingVotes
    votes: Votes
    sites: int

    def __post_init__(self) -> None:
        """Raise ValueError for votes on other columns, so that a site rejects a request with them."""
        like = vars(self.ballot.zero(None))
        if self.sites < 1 or any(own.shape != like[name].shape for name, own in vars(self.votes).items()):
            raise ValueError("the votes do not fit the columns")

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.ballot.reads_columns

    def compute(self, worker: WorkerData) -> Differences:
        sample, counts = self.ballot.sample(worker), self.ballot.code_counts(worker.rows.x)
        own = self.ballot.votes(sample, counts, worker.crowd.min_rows)
        holders, rows = (self.votes.holders - own.holders).numpy(), (self.votes.rows - own.rows).numpy()
        found = {name: _shift(counts[at], holders[:, at], rows[at]) for at, name in enumerate(self.reads_columns)}
        if self._is_reversed(sample, own.directions.numpy()):
            found[TARGET] = (
                "rises with the columns with which it falls at the other sites, as if its coding were reversed"
            )
        return Differences({}, {}, {}, {name: words for name, words in found.items() if words})

    def _is_reversed(self, sample: _Sample, own: Array) -> bool:
        """Whether the site's rows contradict the votes of the rest, and no majority is on its side.

        The rest of a site that is right may be led by the one that is not. In a tie, both sides are named.
        """
        (rising, falling), side = self.votes.directions.numpy(), own[0] - own[1]
        majority = (side * (rising - falling))[(rising > 0) & (falling > 0)].sum()
        agreement = sample.agreement(rest := rising - falling - side)
        # Where all other sites agree on a column, a site that is right is expected well above 0, and so less will do.
        unanimous = self.sites > 2 and (np.abs(rest) == self.sites - 1).any()
        errors = _VOTE if unanimous else NormalDist().inv_cdf(1 - _CHANCE / self.sites)
        return bool(-agreement * np.sqrt(sample.units - 1) > errors and -agreement > _WEAKEST and majority <= 0)


def _shift(counts: Array, holders: Array, rows: Array) -> str | None:
    """Say so if a site's codes run from 0 where most others' run from 1, or the other way round.

    `counts` [codes] are its own rows, and `holders` [2, codes] and `rows` [codes] the votes of the rest. A code that
    stands apart, such as 9 for unknown, does not count.
    """
    first = int(counts[0] == 0)
    last = first + int(np.append(counts[first:], 0).argmin()) - 1
    top = last + 1 - first  # of the codes that run from 1
    if last <= first or top >= _CODES or holders[1, top] or rows[top + 1 : top + 2].any():
        return None
    expected = counts.sum() * rows[0 if first else top] / max(1, rows.sum())
    from_one, from_zero = holders.max(1)
    outvoted = from_one < from_zero if first else from_zero < from_one
    elsewhere = f"{1 - first} to {top - first}"
    return f"is coded {first} to {last}, but elsewhere {elsewhere}" if expected >= _EXPECTED and outvoted else None


def _width(feature: Feature) -> int:
    if feature.kind == "category":
        return len(feature.categories) if len(feature.categories) <= _MOST_LEVELS else 0
    return 1


def _inputs(feature: Feature, table: Table) -> Array:
    """Return a number, or an indicator for each category: [N, width], with NaN for a gap."""
    if feature.kind != "category":
        return cell_values(feature, table)[:, None]
    indicators = category_slots(feature, table, -1)[:, None] == np.arange(_width(feature))
    return np.where(feature.column_in(table).blank[table.rows, None], np.nan, indicators)


def _scaled_ranks(values: Array, min_rows: int) -> Array:
    """Return the ranks in each column [N, columns], with mean 0 and length 1. A gap gets 0.

    So does a whole column in which fewer than `min_rows` rows differ from the middle, since a vote would be theirs.
    """
    ranks = pd.DataFrame(values, dtype=float).rank()
    varied = ((ranks - ranks.median()).abs() > 0).sum().to_numpy() >= min_rows
    centred = (ranks - ranks.mean()).fillna(0).to_numpy(float) * varied
    return np.asarray(centred / np.linalg.norm(centred, axis=0).clip(min=1e-9))

"""The sums from which Newton's method finds the pooled coefficients, over all rows, held-out ones included."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.sparse import csr_array
from torch import Tensor

from feduq.data.labels import group_keys
from feduq.data.rows import Array, Index, parts_of
from feduq.encoders.terms import MOST_TERMS, Term
from feduq.errors import Refusal
from feduq.federation.queries import Query, Statistic, WorkerData
from feduq.models.network import Network

_BLOCK = 2**21  # values at a time
_RIDGE = 1e-11  # above what float32's rounding leaves of an exact relation


@dataclass(frozen=True)
class Movers:
    """For each term, the rows that differ from their site's usual value, and those on each side of its centre."""

    unusual: Tensor
    below: Tensor  # or at it, as are the rows that lack a level
    above: Tensor

    @property
    def at_least(self) -> Array:
        """The rows that are known to move each term. A term that is constant at each site can still differ by site."""
        return self.unusual.maximum(self.below.minimum(self.above)).numpy()


@dataclass(frozen=True)
class TermCounts(Statistic[Movers]):
    """Counts the rows that move each of the encoder's terms.

    A real site counts too few as none, and all but too few as all, so that no small count follows by subtraction.
    """

    row_set, pooled = "all_with_schema", True

    def zero(self, network: Network) -> Movers:
        return Movers(*torch.zeros(3, len(network.schema.encoder.terms), dtype=torch.int64))

    def compute(self, worker: WorkerData) -> Movers:
        if worker.name != worker.crowd.first:
            return worker.zero(self)
        x = _values(worker)
        counts = np.array([_moves(x).sum(0), (x <= 0).sum(0), (x > 0).sum(0)])
        filled = counts[1:].sum(0)
        told = np.where(filled - counts < worker.min_rows, filled, counts) * (counts >= worker.min_rows)
        return Movers(*torch.from_numpy(told))


@dataclass(frozen=True)
class Derivatives:
    """The negative log-likelihood with its derivatives, in the intercepts and then the terms."""

    rows: int
    observations: int
    groups: int
    loss: Tensor
    gradient: Tensor
    hessian: Tensor
    group_products: Tensor  # the summed outer products of the groups' gradients, or nothing


@dataclass(frozen=True)
class NewtonSums(Statistic[Derivatives]):
    """Sums the `Derivatives` of the task's plain likelihood at these estimates. A missing number counts as its mean."""

    terms: tuple[int, ...]  # among the encoder's
    estimates: Tensor
    clustered: bool = False
    masked: bool = False  # the sums leave only in a total, in which every interval of time has enough events

    row_set = "all_with_schema"
    pooled = True  # so that a group which a simulation has dealt to several workers stays one

    def __post_init__(self) -> None:
        """Raise ValueError for arguments that no job makes, so that a site rejects a request with them."""
        if not len(set(self.terms)) == len(self.terms) <= MOST_TERMS or not self.estimates.isfinite().all():
            raise ValueError("the terms or their estimates are out of range")

    @property
    def needs_masks(self) -> bool:
        return self.masked

    def zero(self, network: Network) -> Derivatives:
        size = network.schema.task.plain_likelihood.intercepts + len(self.terms)
        shapes = (), (size,), (size, size), (size * self.clustered,) * 2
        return Derivatives(0, 0, 0, *(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def dense(self, ask: Callable[[Query[Any]], dict[str, Any]]) -> "NewtonSums":
        return replace(self, masked=True)

    def compute(self, worker: WorkerData) -> Derivatives:
        if worker.name != worker.crowd.first:
            return worker.zero(self)
        likelihood = (schema := worker.get_network().schema).task.plain_likelihood
        name = self.terms, self.masked, schema, worker.get_encoded().holdout.group
        x, truth, groups = worker.crowd.latest(name, lambda: _design(worker, self.terms, self.masked))
        intercepts, slopes = np.split(self.estimates.double().numpy(), [first := likelihood.intercepts])
        size, count = first + len(slopes), 0 if groups is None else len(np.unique(groups))
        loss, gradient, hessian = np.zeros(()), np.zeros(size), np.zeros((size, size))
        by_group = np.zeros((count or len(x), size) if self.clustered else (0, 0))
        for start in range(0, len(x), step := _BLOCK // size):
            own = x[part := slice(start, start + step)]
            losses, errors, weights = likelihood.derivatives(intercepts + (own @ slopes)[:, None], truth[part])
            scores, rooted = np.column_stack([errors, own * errors.sum(1)[:, None]]), own.T * np.sqrt(weights.sum(1))
            loss += losses.sum()
            gradient += scores.sum(0)
            hessian += np.block([[np.diag(weights.sum(0)), mixed := weights.T @ own], [mixed.T, rooted @ rooted.T]])
            if self.clustered:
                rows = np.arange(len(own))
                members = (start + rows if groups is None else groups[part]), rows
                by_group += csr_array((np.ones(len(own)), members), (len(by_group), len(own))) @ scores
        sums = map(torch.from_numpy, (loss, gradient, hessian, by_group.T @ by_group))
        return Derivatives(len(x), likelihood.observations(truth), count, *sums)


def _values(worker: WorkerData) -> Array:
    """Return the standardised terms of all rows of the process, [N, terms], with NaN for a missing number."""
    encoder = worker.get_network().schema.encoder
    if not 0 < len(terms := encoder.terms) <= 2 * MOST_TERMS:  # a category's reference is among them
        raise Refusal("Its rows have no plain columns, or too many for coefficients.")
    parts = [part for rows in worker.crowd.rows.values() if len(rows) for part in parts_of(rows.x)]
    x = np.concatenate([*map(encoder.term_values, parts)], dtype=float)
    x -= [own.centre for own in terms]
    x /= [own.scale for own in terms]
    return x


def _design(worker: WorkerData, chosen: tuple[int, ...], masked: bool) -> tuple[Array, Array, Index | None]:
    """Return the terms, the truth and the numbered groups of the rows that are summed."""
    schema, holdout = worker.get_network().schema, worker.get_encoded().holdout
    likelihood, sets = schema.task.plain_likelihood, [holdout.grouped(own) for own in worker.crowd.rows.values()]
    x, truth = _values(worker)[:, list(chosen)], np.concatenate([schema.task.truth(own.labels) for own in sets])
    keys = [group_keys(own.groups) for own in sets if own.groups is not None]
    groups = pd.factorize(np.concatenate([np.array(names, object)[at] for names, at in keys]))[0] if keys else None
    kept = np.flatnonzero(likelihood.known(truth))
    if worker.crowd.is_site and (least := worker.crowd.min_rows) > 1:
        terms, marks = schema.encoder.terms, likelihood.marks(truth)[:, : 1 if masked else None]
        columns = np.column_stack([marks, x, *_references(x, [terms[at] for at in chosen])])
        if len(kept := _common(columns, groups, kept, least)) < len(x):
            worker.withhold("the coefficients' sums of rows unlike its others", least)
    x = np.nan_to_num(x if len(kept) == len(x) else x[kept], copy=False)
    return x, truth[kept], None if groups is None else pd.factorize(groups[kept])[0]


def _references(x: Array, terms: list[Term]) -> list[Array]:
    """Return for each category whether a row has any of its terms. Those that have none are set apart as well."""
    categories = dict.fromkeys(own.column for own in terms if own.role == "level")
    return [x[:, [own.column == name for own in terms]].sum(1) for name in categories]


def _common(columns: Array, groups: Index | None, kept: Index, least: int) -> Index:
    """Return those of the `kept` rows that a site can sum, such that no part of a sum stands for fewer than `least`.

    Rows are left out whole, since to even their values out would bias the estimates.
    """
    while len(kept) >= least:
        filled, moves = ~np.isnan(own := columns[kept]), _moves(columns[kept])
        if 0 < moves[:, 0].sum() < least:  # without its few events, the site would seem to have none
            break
        leaving = np.asarray(moves[:, moves.sum(0) < least].any(1) | filled[:, filled.sum(0) < least].any(1))
        if groups is not None and np.count_nonzero(sizes := np.bincount(groups[kept])) < least:
            leaving |= sizes[groups[kept]] < least
        if not leaving.any():
            leaving = _stand_alone(np.column_stack([np.ones(len(own)), np.nan_to_num(own)]))
        # Other statistics sum all rows, and the difference must not stand for few either.
        if 0 < (absent := len(columns) - len(kept) + leaving.sum()) < least:
            leaving[np.flatnonzero(~leaving)[: least - absent]] = True
        if not leaving.any():
            return kept
        kept = kept[~leaving]
    return kept[:0]


def _stand_alone(x: Array) -> Array:
    """Return a mask of the rows that some combination of the columns singles out, by their leverage.

    The limit is that of `CommonRows`, but a leverage of 1 never passes: two Hessians of such rows would spell them out.
    """
    gram = x.T @ x
    rest = 1 - (x * np.linalg.solve(gram + np.diag(_RIDGE * gram.diagonal().clip(min=1e-30)), x.T).T).sum(1)
    return np.asarray(rest < max(1e-4, min(0.55, rest.sum() / 120) * rest.mean() - 1e-4))


def _moves(x: Array) -> Array:
    """Return a mask of the values that differ from their column's median, which is the value of most if any is."""
    return np.asarray(~np.isnan(x) & (x != torch.from_numpy(x).nanmedian(0).values.numpy()))

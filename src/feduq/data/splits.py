"""Partitioning rows among simulated workers, and holding rows back. The rows of a group always stay together."""

import math

import numpy as np
import pandas as pd

from feduq.data.labels import group_keys
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.table import plain_labels
from feduq.data.times import Clock, ages_by_position, share_later, whole_blocks
from feduq.errors import FeduqError


def deal(rows: Rows, workers: int, partition: str, rng: np.random.Generator) -> list[Index]:
    """Partition the rows, and return each worker's row indices.

    `partition` is "iid", "dirichlet:ALPHA" or "classes:COUNT". Every row is used once, and every worker gets at least
    one.
    """
    unit = np.arange(len(rows)) if rows.groups is None else pd.factorize(_keys(rows))[0]
    first = np.unique(unit, return_index=True)[1]
    if workers > len(first):
        what = "rows" if rows.groups is None else "groups"
        raise FeduqError(
            f"{rows.origin} has {len(first):,} {what} to train on, too few for {workers:,} workers. Lower workers."
        )
    kind, _, amount = partition.partition(":")
    if kind == "iid":
        owner = rng.permutation(len(first)) % workers
    else:
        classes = _strata(plain_labels(rows)[first])
        count = classes.max() + 1
        if kind == "dirichlet":
            shares = rng.dirichlet(np.full(workers, float(amount)), count)
        else:
            shares = _class_shares(count, workers, int(amount), rng)
        owner = _by_shares(classes, shares, rng)
        _fill_empty(owner, workers)
    owner = owner[unit]
    return np.split(np.argsort(owner, kind="stable"), np.cumsum(np.bincount(owner))[:-1])


def hold_back(sets: list[Rows], share: float, rng: np.random.Generator) -> list[np.typing.NDArray[np.bool_]]:
    """Return a mask for each set that marks a random `share` of its rows, or of the groups, which may span sets."""
    if sets[0].groups is None:
        return [random_share(len(rows), share, rng) for rows in sets]
    unit, groups = pd.factorize(np.concatenate([_keys(rows) for rows in sets]))
    held = random_share(len(groups), share, rng)
    return np.split(held[unit], np.cumsum([len(rows) for rows in sets])[:-1])


def random_share(count: int, share: float, rng: np.random.Generator) -> np.typing.NDArray[np.bool_]:
    """Return a mask that marks a random `share` of that many units, but never all."""
    return rng.permutation(count) < min(round(share * count), count - 1)


def hold_back_latest(sets: list[Rows], share: float, clock: Clock | None) -> list[np.typing.NDArray[np.bool_]]:
    """Return a mask for each set that marks the latest `share` of all rows or, without a clock, of each recording."""
    if clock:
        times = share_later(np.concatenate([clock.times(rows) for rows in sets]))
        ages = np.split(times, np.cumsum([len(rows) for rows in sets])[:-1])
    else:
        ages = [ages_by_position(rows) for rows in sets]
    return [whole_blocks(rows, own, np.full(len(own), 0.5)) < share for rows, own in zip(sets, ages, strict=True)]


def _strata(y: Array) -> Index:
    """Return each row's stratum, [N]: its class or, for a continuous target, its decile."""
    classes = pd.factorize(y)[0]
    if y.dtype.kind == "f" and (classes.max() >= 100 or (y != y.round()).any()):
        return pd.factorize(np.searchsorted(np.quantile(y, np.arange(1, 10) / 10), y))[0]
    return classes


def _keys(rows: Rows) -> Array:
    """Return each row's group as normalised text, [N]."""
    assert rows.groups is not None
    keys, codes = group_keys(rows.groups)
    return np.array(keys, object)[codes]


def _class_shares(classes: int, workers: int, each: int, rng: np.random.Generator) -> np.typing.NDArray[np.float64]:
    """Return each worker's share of each class, [classes, workers].

    Workers take turns at the next `each` classes of a shuffled cycle.
    """
    if each > classes or each * workers < classes:
        raise FeduqError(
            f"partition classes:{each} does not fit {classes} classes and {workers} workers. "
            f"Use between {math.ceil(classes / workers)} and {classes} classes a worker."
        )
    turns = np.arange(workers * each)
    has_class = np.zeros((classes, workers))
    has_class[rng.permutation(classes)[turns % classes], turns // each] = 1
    return has_class / has_class.sum(1, keepdims=True)


def _by_shares(classes: Index, shares: np.typing.NDArray[np.float64], rng: np.random.Generator) -> Index:
    """Return a random worker for each row, [N], so that each class is divided by its `shares` [classes, workers]."""
    owner = np.empty(len(classes), np.int64)
    for label, share in enumerate(shares):
        class_rows = rng.permutation(np.flatnonzero(classes == label))
        places = (np.arange(len(class_rows)) + 0.5) / len(class_rows)
        owner[class_rows] = np.searchsorted(np.cumsum(share)[:-1], places)
    return owner


def _fill_empty(owner: Index, workers: int) -> None:
    """Give each empty worker one row of the largest. Redrawing until none is empty may never end."""
    row_counts = np.bincount(owner, minlength=workers)
    for empty in np.flatnonzero(row_counts == 0):
        largest = row_counts.argmax()
        owner[np.argmax(owner == largest)] = empty
        row_counts[largest] -= 1

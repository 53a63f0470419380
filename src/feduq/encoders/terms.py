"""The terms of a regression on the plain columns: each number as it is, each level of a category, and each gap."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from feduq.data.codes import unpadded
from feduq.data.rows import Array
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature, category_slots, feature_values

MOST_TERMS = 500


class Term(NamedTuple):
    """One column of a design matrix. A number is centred and scaled only so that the sums keep their precision."""

    name: str
    column: str
    role: Literal["number", "level", "rarer levels", "gap"]
    centre: float = 0.0
    scale: float = 1.0


def table_terms(features: Sequence[Feature]) -> list[Term]:
    """Return the terms of these columns. Every level has one, since the reference is chosen from their counts."""
    terms = []
    for own in _plain(features):
        if own.kind == "category":
            written = {unpadded(name): name for name in own.with_zeros}
            terms += [Term(f"{own.name} = {written.get(name, name)}", own.name, "level") for name in own.categories]
            terms += [Term(f"{own.name} = (rarer values)", own.name, "rarer levels")] * own.rare
        else:
            terms.append(Term(own.name, own.name, "number", own.mean, own.std))
        terms += [Term(f"{own.name} missing", own.name, "gap")] * own.missing
    return terms


def table_values(features: Sequence[Feature], x: Table) -> Array:
    """Return the values of the `table_terms`, [N, terms]. A missing number is NaN."""
    columns = []
    for own in _plain(features):
        if own.kind == "category":
            slots = category_slots(own, x, len(own.categories) if own.rare else -1)
            columns.append(slots[:, None] == np.arange(own.width))
        else:
            values = feature_values(own, x)[:, None]
            columns += [values, np.isnan(values)] if own.missing else [values]
    return np.concatenate(columns, 1, dtype=float)


def _plain(features: Sequence[Feature]) -> list[Feature]:
    """Leave out the `time`, of which a model reads only parts such as the weekday."""
    return [own for own in features if not own.part]

"""Summing new rows and the model's answers for them, in the form that each reference compares."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.column_names import category, digest, tidy
from feduq.data.tables.table import Table
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import Feature, feature_values
from feduq.encoders.table import TableEncoder
from feduq.inference.trained_model import TrainedModel
from feduq.monitoring.groups import Sums
from feduq.monitoring.reference import EMPTY, Reference
from feduq.monitoring.stuck_columns import Runs
from feduq.monitoring.two_sample_tests import Shares

_MOST_SPELT = 1000  # values of a column in one part of a file, among which spellings are looked for
_MOST_UNLISTED = 100  # values of a column that are counted, so that memory stays bounded
_AT_ONCE = 2**22  # probabilities


def drift_sums(
    model: TrainedModel,
    reference: Reference,
    rows: Rows,
    groups: Index,
    count: int,
    runs: Mapping[tuple[Feature, str], Runs],
) -> list[Sums]:
    """Return the sums of each of `count` groups of checked rows. `groups` [N] gives each row's.

    A sum's key is "rows", or a pair: "flagged", "predictions" or a column's feature, and then the reference's part.
    The rows are also added to the columns' `runs`.
    """
    sums: Sums = {"rows": np.bincount(groups, minlength=count)}
    encoder, task = model.schema.encoder, model.schema.task
    # Only rows that end a whole window have trained, and the others are always unfamiliar.
    answered = np.flatnonzero(encoder.complete(rows.x))
    for feature, values in column_values(encoder, reference.columns, rows.x):
        for part, own in reference.columns[feature].items():
            cells = np.isnan(values) * 1 if part == "gaps" else values
            sums[feature, part] = own.sums(cells[answered], groups[answered], count)
            runs[feature, part].add(own.merged(cells) if isinstance(own, Shares) else cells)
    step = max(1, _AT_ONCE // task.outputs)
    for start in range(0, len(answered) if reference.flagged or reference.predictions else 0, step):
        at = answered[start : start + step]
        p = model.predict(rows if len(at) == len(rows) else rows.take(at))
        answers = {"status": np.asarray(p.status == "unfamiliar") * 1} | task.monitored(p)
        for name, parts in (("flagged", reference.flagged), ("predictions", reference.predictions)):
            for part, own in parts.items():
                sums[name, part] = sums.get((name, part), 0) + own.sums(answers[part], groups[at], count)
    return [{key: own[group].copy() for key, own in sums.items()} for group in range(count)]


def column_values(encoder: Encoder, features: Collection[Feature], x: Any) -> Iterator[tuple[Feature, Array]]:
    """Yield each column's numbers, or each row's index among its categories, where the last is for unseen ones."""
    if features and not isinstance(x, Table):
        yield from zip(features, encoder.numbers(x).T.astype(float), strict=True)
        return
    for feature in features:
        if feature.kind == "category":
            places = TableEncoder.with_features([feature]).store(x)[:, 0].long().numpy()
            yield feature, np.where(places < 0, feature.width, places)
        else:
            yield feature, feature_values(feature, x)


def spellings(feature: Feature, table: Table) -> dict[str, str]:
    """Return how the table spells a column's categories, which the model knows only in lower case or by digest."""
    words = feature.column_in(table).words[0][:_MOST_SPELT]
    known = {name: tidy(str(word)) for word in words for name in (category(word), digest(category(word)))}
    return {name: word for name, word in known.items() if name in feature.places}


def unlisted_values(feature: Feature, table: Table, earlier: Counter[str]) -> Counter[str]:
    """Count the commonest values that are none of the column's categories, together with the `earlier` counts."""
    words, codes = feature.column_in(table).spellings
    counts, found = np.bincount(codes[table.rows] + 1, minlength=len(words) + 1), Counter(earlier)
    found[EMPTY] += 0 if feature.missing else int(counts[0])
    for at in np.argsort(-counts[1:], kind="stable")[:_MOST_SPELT]:
        if feature.listed(words[at]) is None:
            found[tidy(str(words[at]))] += int(counts[at + 1])
    return Counter(dict((+found).most_common(_MOST_UNLISTED)))

"""The figures of a validation, from the replies of the workers that each fold left out."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from feduq.data.tables.column_names import key
from feduq.errors import FeduqError, listing, warn
from feduq.evaluation.metric_sums import Summary, figures, row_count
from feduq.evaluation.metrics.metric import MetricContext
from feduq.federation.queries import add
from feduq.schema.schema import Schema
from feduq.statistics.validation_sums import LeftOut


@dataclass(frozen=True, eq=False)
class Fold:
    """The replies of the workers that one model was trained without."""

    number: int
    schema: Schema
    context: MetricContext
    replies: dict[str, LeftOut]
    errors: dict[str, FeduqError]  # of the workers that could not judge it
    remarks: dict[str, Any]  # what its figures mean, under their keys in results.json


def left_out_figures(reply: LeftOut, context: MetricContext) -> dict[str, Any]:
    """Return the figures of the federated model, with those of the two comparisons nested in them."""

    def nested(summary: Summary) -> dict[str, Any] | None:
        return own if row_count(summary) and "calibration" in (own := figures(summary, context)) else None

    return reply.federated.figures(context) | {"alone": nested(reply.alone), "recalibrated": nested(reply.recalibrated)}


def overall_figures(folds: list[Fold]) -> dict[str, Any]:
    """Return the figures of all left-out rows together. Folds whose model has other classes than most are left out."""
    tasks = [(fold.schema.task.name, fold.schema.classes) for fold in folds]
    usual = Counter(tasks).most_common(1)[0][0]
    same = [fold for fold, task in zip(folds, tasks, strict=True) if task == usual]
    if others := [name for fold in folds if fold not in same for name in fold.replies]:
        warn(f"Without {listing(others)} the model has other classes, so the overall figures leave those rows out.")
    total = reduce(add, (reply for fold in same for reply in fold.replies.values()))
    subgroups = {column: _one_spelling(own) for column, own in _one_spelling(total.federated.subgroups).items()}
    federated = replace(total.federated, subgroups=subgroups, losses=_one_spelling(total.federated.losses))
    return left_out_figures(replace(total, federated=federated), same[0].context)


def _one_spelling(sums: Mapping[str, Any]) -> dict[str, Any]:
    """Add up the entries whose names differ only in spelling. Each fold takes a name from its own first worker."""
    first = {key(name): name for name in reversed(list(sums))}
    return reduce(add, ({first[key(name)]: own} for name, own in sums.items()), {})

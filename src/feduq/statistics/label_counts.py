"""The number of rows that have each label."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feduq.data.labels import Label, distinct, plain
from feduq.errors import FeduqError
from feduq.federation.queries import Query, Statistic, WorkerData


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

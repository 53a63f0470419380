"""The number of rows that have each label."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from feduq.data.labels import Label, distinct, plain
from feduq.errors import FeduqError
from feduq.federation.queries import Statistic, WorkerData


@dataclass(frozen=True)
class LabelCounts(Statistic[dict[str, int]]):
    """Counts the rows of each label. The reply's keys are the labels as JSON texts, which tell 1 from "1"."""

    def zero(self, network: None) -> dict[str, int]:
        return {}

    def compute(self, worker: WorkerData) -> dict[str, int]:
        labels, codes = distinct(worker.rows.labels)
        counts = zip(labels, np.bincount(codes).tolist(), strict=True)
        return {json.dumps(label): count for label, count in counts if worker.may_share(count, "labels")}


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

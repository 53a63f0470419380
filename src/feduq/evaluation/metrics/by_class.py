"""Recall, precision, AUROC and coverage for each class."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from feduq.calibration.conformal import label_scores
from feduq.data.rows import Array
from feduq.evaluation.metrics.metric import Metric, MetricContext
from feduq.metrics import auroc
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import ratio


def _sums(prediction: Prediction, truth: Array, context: MetricContext) -> dict[str, Any]:
    """Count each class's rows, answers, right answers and covered rows, [K] each, and rank its probabilities."""
    if (p := prediction.probabilities) is None:
        return {}
    classes = np.arange(p.shape[1])
    real, said = truth[:, None] == classes, p.argmax(1)[:, None] == classes  # [N, K] each
    sums = {"rows": real.sum(0), "said": said.sum(0), "right": (real & said).sum(0)}
    sums["probabilities"] = context.ranked(p, lambda p: -label_scores(p), 2 * classes + real, 2 * len(classes))
    return sums if prediction.sets is None else sums | {"covered": (real & prediction.sets).sum(0)}


def _figures(sums: Mapping[str, Any], context: MetricContext) -> dict[str, Any]:
    ranks, rows, right = sums["probabilities"].by_group(), sums["rows"], sums["right"]
    classes = {
        str(label): {
            "rows": int(rows[k]),
            "recall": ratio(right[k], rows[k]),
            "precision": ratio(right[k], sums["said"][k]),
            "auroc": auroc(ranks[2 * k], ranks[2 * k + 1]),
            **({"coverage": ratio(sums["covered"][k], rows[k])} if "covered" in sums else {}),
        }
        for k, label in enumerate(context.task.classes)
    }
    return {"classes": classes}


BY_CLASS = Metric(_sums, _figures)

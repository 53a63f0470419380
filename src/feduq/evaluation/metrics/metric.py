"""The interface of a metric, and sums in a fixed grid of bins, from which curves are drawn without the rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from feduq.calibration.conformal import Histogram
from feduq.calibration.statuses import Calibrated
from feduq.data.rows import Array
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import Task


@dataclass(frozen=True)
class ExactScores:
    """Scores as they are, with the group of each. They stand in for a `Histogram` where the rows are at hand."""

    scores: Tensor
    group: Tensor
    groups: int

    def by_group(self) -> list[Array]:
        """Return the scores of each group."""
        ends = self.group.bincount(minlength=self.groups).cumsum(0)
        return np.split(self.scores[self.group.argsort()].numpy(), ends[:-1].numpy())


@dataclass(frozen=True)
class MetricContext:
    """The facts that a metric needs beside the rows, such as the task and the calibration."""

    task: Task
    calibrated: Calibrated
    error_cutoff: float  # past which an answer counts as wrong
    exact: bool  # keep every score; otherwise they go into bins, and rows within about 0.2% of each other tie
    ood: Mapping[str, Prediction] = field(default_factory=dict)  # on the unfamiliar sets, for `Metric.figures`
    by_rank: bool = False  # bin the scores' ranks among these rows, so that rows of different models can be added

    def ranked(
        self, scores: Array, binned: Callable[[Tensor], Tensor], group: Array, groups: int
    ) -> Histogram | ExactScores:
        """Return the scores by group, in a form that keeps their order: as they are, or as a histogram.

        `binned` is a rising function that spreads them over the bins.
        """
        values, group_of = torch.from_numpy(scores), torch.from_numpy(group).long().ravel()
        if self.exact:
            return ExactScores(values.ravel(), group_of, groups)
        if self.by_rank:
            return Histogram.of(
                torch.from_numpy((rankdata(scores, axis=0) - 0.5) / max(1, len(scores))).logit().ravel(),
                group_of,
                groups,
            )
        return Histogram.of(binned(values).ravel(), group_of, groups)


class Metric(NamedTuple):
    """A metric as two functions: one sums over some rows, and the other turns the sums of all rows into figures."""

    # Maps a prediction and the truth to numbers, arrays or ranked scores that add up, or to {} if it does not apply.
    sums: Callable[[Prediction, Array, MetricContext], dict[str, Any]]
    # Maps those sums over all rows to entries of a run in results.json.
    figures: Callable[[Mapping[str, Any], MetricContext], dict[str, Any]]
    listed: bool = False  # it is only for the tasks that name it among their `own_metrics`


_EDGES = np.sinh(np.linspace(-4.5, 4.5, 360))  # bins of 0.025 near 0, which widen out to ±45


def binned(position: Array, **values: Array) -> dict[str, Array]:
    """Return the number of `rows` whose position lies in each bin, and the sum of each of their `values`."""
    at, count = np.searchsorted(_EDGES, position), len(_EDGES) + 1
    sums = {name: np.bincount(at, own, count).astype(float) for name, own in values.items()}
    return {"rows": np.bincount(at, minlength=count), **sums}


def merged(groups: int, rows: Array, *sums: Array) -> list[Array]:
    """Join neighbouring bins into at most that many groups with about equal numbers of rows. None is empty."""
    group = ((np.cumsum(rows) - rows / 2) * groups // max(1, rows.sum())).astype(int)
    used = np.bincount(group, rows) > 0
    return [np.bincount(group, part)[used] for part in (rows, *sums)]


def calibration_curve(rows: Array, predicted: Array, observed: Array) -> dict[str, list[float]]:
    """Return the mean prediction and the mean outcome in up to ten groups of at least about 30 rows."""
    rows, predicted, observed = merged(int(np.clip(rows.sum() // 30, 1, 10)), rows, predicted, observed)
    curve = {"rows": rows.round().clip(min=1).astype(int), "predicted": predicted / rows, "observed": observed / rows}
    return {name: values.tolist() for name, values in curve.items()}

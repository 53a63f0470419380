"""The interface of a metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from torch import Tensor

from feduq.calibration.histogram import Histogram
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

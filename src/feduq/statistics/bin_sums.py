"""Sums of the target within the bins of each number, which show where its effect bends or jumps."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from feduq.data.bisection import edges_below
from feduq.data.rows import Array
from feduq.encoders.table import TableEncoder
from feduq.federation.queries import Statistic, WorkerData
from feduq.statistics.moments import FARTHEST_TARGET, check_edges, shareable_numbers
from feduq.tasks.registry import AnyTask

_MOST_CLASSES = 16  # further ones share a place with these


@dataclass(frozen=True)
class TargetsInBins:
    """The rows [columns, bins] and the sums of their targets [columns, bins, K]. A class is its one-hot vector."""

    rows: Tensor
    sums: Tensor


@dataclass(frozen=True, eq=False)
class BinSums(Statistic[TargetsInBins]):
    """Sums the encoded targets between each number's edges. A real site leaves out the bins that have few rows.

    It counts a class of few rows as its commonest, since the bins of a class of one row are that row's values.
    """

    edges: Tensor  # [columns, E] in float64, which make E + 1 bins
    encoder: TableEncoder
    task: AnyTask

    def __post_init__(self) -> None:
        check_edges(self.edges)

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.encoder.columns

    def zero(self, network: None) -> TargetsInBins:
        shape = len(self.edges), self.edges.shape[1] + 1
        width = 1 if self.task.labels_are == "quantities" else min(_MOST_CLASSES, self.task.conformal_groups)
        return TargetsInBins(torch.zeros(shape, dtype=torch.int64), torch.zeros(*shape, width, dtype=torch.float64))

    def compute(self, worker: WorkerData) -> TargetsInBins:
        total, encoded, done = self.zero(None), self.task.encode(worker.rows.labels), 0
        bins, width = total.sums.shape[1:]
        least = worker.crowd.min_rows if worker.crowd.is_site else 1  # a bin may be as thin in a masked sum
        if self.task.labels_are == "quantities":
            places, weights = torch.zeros(len(encoded), dtype=torch.int64), encoded.double()
        else:
            places, weights = self.task.class_of(encoded) % width, torch.ones(len(encoded), dtype=torch.float64)
        if (small := (counts := places.bincount(minlength=1))[places] < least).any():
            places[small] = counts.argmax()  # if they were left out, the histograms would show where
            worker.withhold("the bins of a class", least)
        weights, gaps = weights.clamp(-FARTHEST_TARGET, FARTHEST_TARGET), np.zeros(len(self.edges), np.int64)
        for chunk in shareable_numbers(worker, self.encoder):
            own, values = slice(done, done := done + len(chunk)), torch.from_numpy(np.ascontiguousarray(chunk.T, float))
            found, filled = edges_below(self.edges, values, or_equal=True), ~values.isnan()
            total.rows.scatter_add_(1, found, filled.long())
            total.sums.view(-1, bins * width).scatter_add_(
                1, found.mul_(width).add_(places[own]), weights[own] * filled
            )
            gaps += (~filled).sum(1).numpy()
        if (hidden := torch.from_numpy(_hidden(total.rows.numpy(), gaps, least))).any():
            worker.withhold("the targets in some bins", least)
        return TargetsInBins(total.rows * ~hidden, total.sums * ~hidden[..., None])


def _hidden(rows: Array, gaps: Array, min_rows: int) -> Array:
    """Return a mask of the bins to leave out.

    The sum of all targets is known, so the rows that are in no bin that is told must not be few either.
    """
    hidden = (rows > 0) & (rows < min_rows)
    untold = gaps + (rows * hidden).sum(1)
    short = np.flatnonzero((untold > 0) & (untold < min_rows))
    hidden[short, np.where(rows < min_rows, np.inf, rows)[short].argmin(1)] = True
    return hidden

"""Histograms of a table's numbers and of a numeric target, from which quantiles over all workers are found."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.encoders.table import TableEncoder
from feduq.federation.queries import Statistic, WorkerData
from feduq.statistics.moments import shareable_numbers, shareable_targets


@dataclass(frozen=True, eq=False)
class ValueHistograms(Statistic[Tensor]):
    """Counts each column's values between rising edges. A value that equals an edge counts above it."""

    edges: Tensor  # [columns, E] in float64; the reply is [columns, E + 1]

    def __post_init__(self) -> None:
        """Raise ValueError for edges that no job makes, so that a site rejects a request with them."""
        if self.edges.ndim != 2 or self.edges.dtype != torch.float64 or not (self.edges.diff() >= 0).all():
            raise ValueError("the edges are no matrix of rising numbers")

    def zero(self, network: None) -> Tensor:
        return torch.zeros(len(self.edges), self.edges.shape[1] + 1, dtype=torch.int64)

    def count(self, chunks: Iterable[Array]) -> Tensor:
        """Count values that come in chunks of [N, columns]. NaN is a missing value."""
        counts = self.zero(None)
        for chunk in chunks:
            values = torch.tensor(chunk.T, dtype=torch.float64).contiguous()
            counts.scatter_add_(1, torch.searchsorted(self.edges, values, right=True), (~values.isnan()).long())
        return counts


@dataclass(frozen=True, eq=False)
class TargetHistogram(ValueHistograms):
    """Counts the values of a numeric target, as one column."""

    def compute(self, worker: WorkerData) -> Tensor:
        return self.count([shareable_targets(worker, worker.rows)])


@dataclass(frozen=True, eq=False)
class InputHistograms(ValueHistograms):
    """Counts the values of each number and date that the encoder reads."""

    encoder: TableEncoder

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.encoder.columns

    def compute(self, worker: WorkerData) -> Tensor:
        return self.count(shareable_numbers(worker, self.encoder))

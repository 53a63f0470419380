"""Moments and histograms of the columns and the target, from which they are scaled and binned."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array, Rows
from feduq.data.unusual_values import Bounds
from feduq.encoders.registry import AnyEncoder
from feduq.encoders.table import TableEncoder
from feduq.errors import Refusal, listing
from feduq.federation.protocol import Workers
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.tasks.registry import AnyTask


@dataclass(frozen=True)
class MomentSums:
    """The number of values, and the sums of their offsets from a centre and of the squared offsets: [columns] each."""

    count: Tensor
    offsets: Tensor
    squares: Tensor

    def __post_init__(self) -> None:
        """Raise ValueError for sums that no rows can have, so that a site's reply is rejected."""
        if (self.squares < 0).any():
            raise ValueError("a sum of squares is negative")

    @staticmethod
    def of(values: Array, centre: Sequence[float]) -> "MomentSums":
        """Sum the values [N, columns]. NaN is a missing value, and an empty centre is zero."""
        offsets = torch.from_numpy(np.subtract(values, centre or 0, dtype=float))
        return MomentSums((~offsets.isnan()).sum(0), offsets.nansum(0), offsets.square().nansum(0))

    def mean_and_std(self) -> tuple[Array, Array]:
        """Return each column's mean offset from the centre, and its standard deviation."""
        mean, square = (sums / self.count.clamp(min=1) for sums in (self.offsets, self.squares))
        return mean.numpy(), (square - mean**2).clamp(min=0).sqrt().numpy()


@dataclass(frozen=True)
class TargetMoments(Statistic[MomentSums]):
    """Sums the moments of a numeric target about `centre`, as one column."""

    centre: tuple[float, ...] = ()
    unsigned: bool = False  # see `Task.labels_are_times`

    def zero(self, network: None) -> MomentSums:
        return MomentSums.of(np.zeros((0, 1)), ())

    def compute(self, worker: WorkerData) -> MomentSums:
        targets = shareable_targets(worker, worker.rows)
        return MomentSums.of(np.abs(targets) if self.unsigned else targets, self.centre)


@dataclass(frozen=True)
class InputMoments(Statistic[MomentSums]):
    """Sums the moments about `centre` of each channel or column that the encoder scales."""

    encoder: AnyEncoder
    centre: tuple[float, ...] = ()

    @property
    def reads_columns(self) -> Sequence[str]:
        return self.encoder.columns

    def zero(self, network: None) -> MomentSums:
        return MomentSums.of(np.zeros((0, self.encoder.channels)), ())

    def compute(self, worker: WorkerData) -> MomentSums:
        return reduce(add, (MomentSums.of(part, self.centre) for part in shareable_numbers(worker, self.encoder)))


def shareable_numbers(worker: WorkerData, encoder: AnyEncoder) -> Iterator[Array]:
    """Yield the encoder's `numbers` in chunks, with the values coarsened that would show through their sums."""
    if not encoder.accepts(x := worker.rows.x):
        raise Refusal(f"It does not hold {encoder}.")
    chunks = map(encoder.numbers, encoder.chunks(x))
    if len(encoder.shape) > 1 and encoder.dtype in ("uint8", "uint16"):  # no pixel outweighs all others
        return chunks
    width = math.prod(encoder.shape) if len(encoder.shape) > 1 else encoder.channels
    bounds = worker.crowd.bounds(encoder, width, lambda rows: encoder.numbers(rows.x))
    return _coarsened(worker, bounds, chunks, encoder.channel_names or encoder.columns_at(range(encoder.channels)))


def shareable_targets(worker: WorkerData, rows: Rows) -> Array:
    """Return the numeric targets of some of the worker's rows, [N, 1], coarsened as `shareable_numbers` are."""

    def targets(own: Rows) -> Array:
        return own.labels.astype(float)[:, None]

    bounds = replace(worker.crowd.bounds("target", 1, targets), sparse=np.zeros(1, bool))
    return np.concatenate([*_coarsened(worker, bounds, [targets(rows)], ["the target"])])


def shareable_labels(worker: WorkerData) -> Array:
    """Return the labels of the rows that a query stands for. A wild number would show in their errors."""
    rows = worker.chosen_rows
    is_number = worker.get_network().schema.task.labels_are == "quantities"
    return shareable_targets(worker, rows)[:, 0] if is_number else rows.labels


def _coarsened(worker: WorkerData, bounds: Bounds, chunks: Iterable[Array], names: Sequence[str]) -> Iterator[Array]:
    changed = np.zeros(len(names), bool)
    for chunk in chunks:
        yield (values := bounds.coarsened(chunk))
        if values is not chunk:
            changed |= (~np.isclose(values, chunk, 1e-12, 0, equal_nan=True)).any(0)
    for columns, what in ((changed & bounds.sparse, "the values"), (changed & ~bounds.sparse, "unusual values")):
        if columns.any():
            worker.withhold(f"{what} of {listing(compress(names, columns))}", worker.crowd.min_rows)


def pooled_moments(workers: Workers, statistic: InputMoments | TargetMoments) -> tuple[Array, Array, Array]:
    """Return the count, mean and standard deviation of each column over all workers' rows.

    Where a mean is far larger than its spread, the sum of squares has lost the spread's digits. The workers then sum
    again, about that mean.
    """
    sums = workers.total(statistic)
    mean, std = sums.mean_and_std()
    if not (1000 * std >= np.abs(mean)).all():
        rest, std = workers.total(replace(statistic, centre=tuple(mean.tolist()))).mean_and_std()
        mean = mean + rest
    return sums.count.numpy(), mean, std


def check_edges(edges: Tensor) -> None:
    """Raise ValueError for edges that no job makes, so that a site rejects a request with them."""
    if edges.ndim != 2 or edges.dtype != torch.float64 or not (edges.diff() >= 0).all():
        raise ValueError("the edges are no matrix of rising numbers")


@dataclass(frozen=True, eq=False)
class ValueHistograms(Statistic[Tensor]):
    """Counts each column's values between rising edges. A value that equals an edge counts above it."""

    edges: Tensor  # [columns, E] in float64; the reply is [columns, E + 1]

    def __post_init__(self) -> None:
        check_edges(self.edges)

    def zero(self, network: None) -> Tensor:
        return torch.zeros(len(self.edges), self.edges.shape[1] + 1, dtype=torch.int64)

    def count(self, chunks: Iterable[Array]) -> Tensor:
        """Count values that come in chunks of [N, columns]. NaN is a missing value."""
        counts = self.zero(None)
        for chunk in chunks:
            # Sorting the values and searching for the edges is several times quicker than the other way round.
            values = torch.from_numpy(np.sort(np.ascontiguousarray(chunk.T, float)))  # NaN comes last
            filled = torch.from_numpy(np.count_nonzero(~np.isnan(chunk), 0))[:, None]
            below = torch.searchsorted(values.nan_to_num_(math.inf, math.inf, -math.inf), self.edges)
            counts += below.diff(prepend=0 * filled, append=filled)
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


FARTHEST_TARGET = 4.0  # standard deviations of a numeric target, so that a wild one cannot make the sum


@dataclass(frozen=True)
class SpreadSums:
    """The sums from which the variance within the workers follows, and for a quantity also that of all rows."""

    within: Tensor  # the squared offsets from each worker's own mean
    freedom: int
    moments: MomentSums  # of a quantity

    def __post_init__(self) -> None:
        """Raise ValueError for sums that no rows can have, so that a site's reply is rejected."""
        if (self.within < 0).any() or self.freedom < 0:
            raise ValueError("a sum of squares or a count is negative")


@dataclass(frozen=True)
class TargetSpread(Statistic[SpreadSums]):
    """Sums the spread of the encoded targets within each worker. A class counts as its one-hot vector.

    Unlike other statistics, the sum depends on who holds which rows.
    """

    task: AnyTask

    def zero(self, network: None) -> SpreadSums:
        return SpreadSums(torch.zeros((), dtype=torch.float64), 0, MomentSums.of(np.zeros((0, 1)), ()))

    def compute(self, worker: WorkerData) -> SpreadSums:
        task, nothing = self.task, self.zero(None)
        encoded = task.encode(worker.rows.labels)
        targets = (encoded if task.labels_are == "quantities" else task.class_of(encoded)).numpy()
        if not len(targets):
            return nothing
        if task.label_classes:
            variance = 1 - np.square(np.unique(targets, return_counts=True)[1] / len(targets)).sum()
            moments = nothing.moments
        else:
            values = targets.astype(float).clip(-FARTHEST_TARGET, FARTHEST_TARGET)
            variance, moments = values.var(), MomentSums.of(values[:, None], ())
        return SpreadSums(
            torch.tensor(len(targets) * max(0.0, variance), dtype=torch.float64), len(targets) - 1, moments
        )

"""Counts, sums and sums of squares, from which inputs and targets are standardised."""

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
from feduq.errors import Refusal, listing
from feduq.federation.protocol import Workers
from feduq.federation.queries import Statistic, WorkerData, add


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

    def zero(self, network: None) -> MomentSums:
        return MomentSums.of(np.zeros((0, 1)), ())

    def compute(self, worker: WorkerData) -> MomentSums:
        return MomentSums.of(shareable_targets(worker, worker.rows), self.centre)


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
    if len(encoder.shape) > 1:  # a row of an image or a signal has many values in each channel
        return chunks
    bounds = worker.crowd.bounds(encoder, encoder.channels, lambda rows: encoder.numbers(rows.x))
    return _coarsened(worker, bounds, chunks, encoder.channel_names or encoder.columns_at(range(encoder.channels)))


def shareable_targets(worker: WorkerData, rows: Rows) -> Array:
    """Return the numeric targets of some of the worker's rows, [N, 1], coarsened as `shareable_numbers` are."""

    def targets(own: Rows) -> Array:
        return own.labels.astype(float)[:, None]

    bounds = replace(worker.crowd.bounds("target", 1, targets), sparse=np.zeros(1, bool))
    return np.concatenate([*_coarsened(worker, bounds, [targets(rows)], ["the target"])])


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

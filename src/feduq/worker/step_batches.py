"""The batches of a chunk of workers, laid side by side for each of their steps."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from feduq.models.network import Network
from feduq.schema.encoded_rows import EncodedRows
from feduq.worker.augmentation import augmented
from feduq.worker.engine import WorkItem

_GATHERED_VALUES = 2**17  # of the inputs of small steps, which are looked up together
_STILL = np.zeros((1, 5), np.float32)  # the moves of the row that pads an empty batch


class Batch(NamedTuple):
    """One step's rows of all workers that take it, end to end. Each worker has as many, with its padding."""

    workers: int
    x: Tensor
    y: Tensor
    share: Tensor  # [rows] of its worker's mean loss
    real: Tensor | None  # [rows]: 0 for padding; None where there is none


class StepBatches:
    """The batches of work items that are in falling order of their number of steps.

    A short batch is padded by repeating its last row, and an empty one with any row.
    """

    def __init__(
        self, items: Sequence[WorkItem], network: Network, encoded: EncodedRows, augment: Sequence[str]
    ) -> None:
        self._items, self._network, self._encoded, self._augment = items, network, encoded, augment
        steps = np.array([len(item.batch_sizes) for item in items])
        sizes = np.concatenate([item.batch_sizes for item in items])
        # Each array has one entry for each batch, ordered by step and then by item.
        owners = np.repeat(np.arange(len(items)), steps)
        step = np.arange(len(sizes)) - (np.cumsum(steps) - steps)[owners]
        order = np.argsort(step, kind="stable")
        firsts, sizes, owners = (np.cumsum(sizes) - sizes)[order], sizes[order], owners[order]
        workers = np.bincount(step)
        edges = np.cumsum(workers) - workers
        widths = np.maximum.reduceat(sizes, edges).clip(min=1)
        self._workers, self._lengths = workers.tolist(), workers * widths
        self._padded = (np.minimum.reduceat(sizes, edges) < widths).tolist()
        padded_sizes = np.repeat(widths, workers)
        self._firsts, self._owners = np.cumsum(padded_sizes) - padded_sizes, owners
        # From here on each has one entry for each row, padding included.
        batch_size = np.repeat(sizes, padded_sizes)
        columns = np.arange(len(batch_size)) - np.repeat(self._firsts, padded_sizes)
        # An empty batch takes the row before its place. That may be -1, for which `__iter__` appends a row.
        self._rows = np.repeat(firsts, padded_sizes) + np.minimum(columns, batch_size - 1)
        self._real = (columns < batch_size).astype(np.float32)
        self._share = self._real / np.maximum(batch_size, 1, dtype=np.float32)

    def __iter__(self) -> Iterator[Batch]:
        network, lengths = self._network, self._lengths.tolist()
        places = np.concatenate([*(item.rows for item in self._items), [0]])[self._rows]
        moves = np.concatenate([*(item.moves() for item in self._items), _STILL])[self._rows] if self._augment else None
        share, real = (torch.from_numpy(own).to(network.device).split(lengths) for own in (self._share, self._real))
        # A Dataset may draw random numbers, and so is read only when its step has come.
        most = 1 if self._encoded.streamed else max(1, _GATHERED_VALUES // math.prod(network.schema.encoder.shape))
        starts = (np.cumsum(self._lengths) - self._lengths).tolist()
        for _, group in groupby(range(len(lengths)), lambda step: starts[step] // most):
            steps = list(group)
            rows, parts = slice(starts[steps[0]], starts[steps[-1]] + lengths[steps[-1]]), [lengths[at] for at in steps]
            x, y = self._encoded.batch(places[rows])
            x = x if moves is None else augmented(x, moves[rows], self._augment)
            # Unlike the parts of a plain split, these may be changed in place, as a module may do to its input.
            for at, inputs, targets in zip(steps, x.unsafe_split_with_sizes(parts), y.split(parts), strict=True):
                yield Batch(self._workers[at], inputs, targets, share[at], real[at] if self._padded[at] else None)

    def mean_losses(self, losses: Sequence[Tensor]) -> Tensor:
        """Return each item's mean loss, [items], from the losses of each step's rows."""
        values = torch.cat(list(losses)).cpu().numpy() if losses else self._real
        with np.errstate(all="ignore"):  # a worker may have diverged
            totals = np.bincount(self._owners, np.add.reduceat(values * self._real, self._firsts), len(self._items))
            means = (totals / [max(1, len(item.rows)) for item in self._items]).astype(np.float32)
        return torch.from_numpy(means).to(self._network.device)

"""The class sums and the Gram matrix of one vector for each training row."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.triangles import packed
from feduq.data.rows import Index
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler

_GRAM_ROWS = 2048  # for each product: with fewer, adding up the matrices costs more than making them


@dataclass(frozen=True)
class ClassSums:
    """The row count and the vector sum of each class, and the Gram matrix of all vectors.

    The sums are in float64, since a covariance is the small difference of two of them.
    """

    counts: Tensor  # [classes]; a task without classes has one
    sums: Tensor  # [classes, D]
    gram: Tensor  # its diagonal blocks, `packed`
    level_counts: Tensor  # [levels] of the columns that are counted


@dataclass(frozen=True)
class VectorSums(Statistic[ClassSums]):
    """Sums one member's vectors over the training rows. A real site leaves out classes with too few rows."""

    row_set = "training"

    member: Posterior  # of one member

    @abstractmethod
    def vectors(self, sampler: Sampler, x: Tensor, y: Tensor) -> Tensor:
        """Return the vectors [N, D] that are summed for a batch of inputs and targets."""

    def blocks(self, network: Network, width: int) -> list[int]:
        """Return the sizes of the diagonal blocks of the Gram matrix that are needed."""
        return [width]

    def level_counts(self, x: Tensor) -> Tensor:
        """Return the counts of levels in a batch of inputs."""
        return torch.zeros(0, dtype=torch.int64)

    def zero(self, network: Network) -> ClassSums:
        x = network.example(2)
        vectors = self.vectors(Sampler(network, self.member), x, torch.zeros(2))[:0]
        return self._sums(network, vectors, torch.zeros(0, dtype=torch.int64), self.level_counts(x[:0]))

    def compute(self, worker: WorkerData) -> ClassSums:
        classes = worker.get_network().schema.task.class_of(worker.get_encoded().targets(worker.places))
        common = [worker.may_share(rows, "the feature sums of classes") for rows in classes.bincount().tolist()]
        return self.of_rows(worker, worker.places[np.array(common, bool)[classes.numpy()]])

    def of_rows(self, worker: WorkerData, places: Index) -> ClassSums:
        """Return the sums over those of the worker's encoded rows, with nothing withheld."""
        network, encoded, sampler = worker.get_network(), worker.get_encoded(), worker.sampler(self.member)

        def sums(at: Index) -> ClassSums:
            batches = encoded.batches(at, sampler.rows_at_once)
            vectors, levels = zip(
                *((self.vectors(sampler, x, y), self.level_counts(x)) for x, y in batches), strict=True
            )
            classes = network.schema.task.class_of(encoded.targets(at))
            return self._sums(network, torch.cat(vectors), classes, reduce(add, levels))

        if not len(places):
            return self.zero(network)
        return reduce(add, map(sums, np.split(places, range(_GRAM_ROWS, len(places), _GRAM_ROWS))))

    def _sums(self, network: Network, vectors: Tensor, classes: Tensor, levels: Tensor) -> ClassSums:
        count, width = len(network.schema.classes) or 1, vectors.shape[1]
        sums = vectors.new_zeros(count, width).index_add_(0, classes, vectors)
        gram = packed(part.T @ part for part in vectors.split(self.blocks(network, width), 1))
        return ClassSums(classes.bincount(minlength=count), sums, gram, levels)

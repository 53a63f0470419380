"""The class sums and the Gram matrix of the features, from which the Mahalanobis distance is fitted."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from feduq.calibration.mahalanobis import as_vectors
from feduq.data.rows import Index
from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior, Sampler

_GRAM_ROWS = 2048  # for each product: with fewer, adding up the matrices costs more than making them


@dataclass(frozen=True)
class ClassSums:
    """The row count and the vector sum of each class, and the Gram matrix of all vectors."""

    counts: Tensor  # [classes]; a task without classes has one
    sums: Tensor  # [classes, D]
    gram: Tensor  # [D, D]


@dataclass(frozen=True)
class FeatureSums(Statistic[ClassSums]):
    """Sums one member's distance vectors over the training rows. A real site leaves out classes with too few rows."""

    row_set = "training"

    member: Posterior  # of one member

    def zero(self, network: Network) -> ClassSums:
        vectors = self.vectors(Sampler(network, self.member), network.example(2), torch.zeros(2))[:0]
        return _class_sums(vectors, torch.zeros(0, dtype=torch.int64), network)

    def compute(self, worker: WorkerData) -> ClassSums:
        classes = worker.get_network().schema.task.class_of(worker.get_encoded().targets(worker.places))
        common = [worker.may_share(rows, "the feature sums of classes") for rows in classes.bincount().tolist()]
        return self.of_rows(worker, worker.places[np.array(common, bool)[classes.numpy()]])

    def vectors(self, sampler: Sampler, x: Tensor, y: Tensor) -> Tensor:
        """Return the vectors [N, D] that are summed for a batch of inputs and targets."""
        encoder = sampler.network.schema.encoder
        return as_vectors(sampler.with_features(x)[1], encoder.winsorised(x), encoder.distance_inputs)

    def of_rows(self, worker: WorkerData, places: Index) -> ClassSums:
        """Return the sums over those of the worker's encoded rows, with nothing withheld."""
        network, encoded, sampler = worker.get_network(), worker.get_encoded(), worker.sampler(self.member)

        def sums(at: Index) -> ClassSums:
            vectors = torch.cat([self.vectors(sampler, x, y) for x, y in encoded.batches(at, sampler.rows_at_once)])
            return _class_sums(vectors, network.schema.task.class_of(encoded.targets(at)), network)

        if not len(places):
            return self.zero(network)
        return reduce(add, map(sums, np.split(places, range(_GRAM_ROWS, len(places), _GRAM_ROWS))))


def _class_sums(vectors: Tensor, classes: Tensor, network: Network) -> ClassSums:
    count = len(network.schema.classes) or 1
    sums = vectors.new_zeros(count, vectors.shape[1]).index_add_(0, classes, vectors)
    return ClassSums(classes.bincount(minlength=count), sums, vectors.T @ vectors)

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
        vectors = _vectors(Sampler(network, self.member), network.example(1))[:0]
        return _class_sums(vectors, torch.zeros(0, dtype=torch.int64), network)

    def compute(self, worker: WorkerData) -> ClassSums:
        network, encoded, sampler = worker.get_network(), worker.get_encoded(), worker.sampler(self.member)
        classes = network.schema.task.class_of(encoded.targets(worker.places))
        common = [worker.may_share(rows, "the feature sums of classes") for rows in classes.bincount().tolist()]
        kept = np.array(common, bool)[classes.numpy()]

        def sums(at: Index) -> ClassSums:
            batches = encoded.batches(worker.places[at], sampler.rows_at_once)
            return _class_sums(torch.cat([_vectors(sampler, x) for x, _ in batches]), classes[at], network)

        if not kept.any():
            return self.zero(network)
        return reduce(add, map(sums, np.split(np.flatnonzero(kept), range(_GRAM_ROWS, kept.sum(), _GRAM_ROWS))))


def _vectors(sampler: Sampler, x: Tensor) -> Tensor:
    return as_vectors(sampler.with_features(x)[1], x, bool(sampler.network.schema.encoder.distance_inputs))


def _class_sums(vectors: Tensor, classes: Tensor, network: Network) -> ClassSums:
    count = len(network.schema.classes) or 1
    sums = vectors.new_zeros(count, vectors.shape[1]).index_add_(0, classes, vectors)
    return ClassSums(classes.bincount(minlength=count), sums, vectors.T @ vectors)

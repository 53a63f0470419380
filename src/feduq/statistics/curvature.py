"""The Kronecker factors of the last layer's curvature, for the Laplace approximation."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.federation.queries import Statistic, WorkerData, add
from feduq.models.network import Network
from feduq.models.posterior import Posterior
from feduq.statistics.common_rows import CommonRows


@dataclass(frozen=True)
class KroneckerFactors:
    """The two factors of the last layer's curvature, each a square matrix that is summed over `rows` rows."""

    rows: int
    inputs: Tensor  # Σ φφᵀ over the layer's inputs φ
    outputs: Tensor  # Σ ∂²loss/∂outputs²


@dataclass(frozen=True)
class Curvature(Statistic[KroneckerFactors]):
    """Sums the Kronecker factors of one member's last layer over the training rows."""

    row_set = "training"

    member: Posterior  # of one member

    def zero(self, network: Network) -> KroneckerFactors:
        outputs, inputs = network.head_entries[0].shape
        inputs += len(network.head_entries) - 1
        return KroneckerFactors(0, *(torch.zeros(side, side, dtype=torch.float64) for side in (inputs, outputs)))

    def compute(self, worker: WorkerData) -> KroneckerFactors:
        network, total = worker.get_network(), worker.zero(self)
        for block in CommonRows.of(worker, worker.sampler(self.member)).blocks():
            features = F.pad(block.features.double(), (0, len(network.head_entries) - 1), value=1.0)  # a bias's input
            fisher = network.schema.task.fisher_information(block.outputs.double())
            total = add(total, KroneckerFactors(len(features), features.T @ features, fisher))
        return total

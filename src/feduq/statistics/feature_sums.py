"""The class sums and the Gram matrix of the features, from which the Mahalanobis distance is fitted."""

from dataclasses import dataclass

from torch import Tensor

from feduq.calibration.mahalanobis import Distance, fit_distance
from feduq.calibration.projection import Projection
from feduq.calibration.triangles import symmetric
from feduq.models.network import Network
from feduq.models.posterior import Sampler
from feduq.statistics.vector_sums import ClassSums, VectorSums


@dataclass(frozen=True)
class FeatureSums(VectorSums):
    """Sums the vectors that distances are taken on. Features and inputs are whitened apart, in a block each."""

    projection: Projection

    def vectors(self, sampler: Sampler, x: Tensor, y: Tensor) -> Tensor:
        encoder = sampler.network.schema.encoder
        return self.projection.vectors(sampler.with_features(x)[1], encoder.winsorised(x), encoder.distance_inputs)

    def blocks(self, network: Network, width: int) -> list[int]:
        entries = self.projection.input_entries(network.schema.encoder.distance_inputs)
        return [width - entries, entries]

    def level_counts(self, x: Tensor) -> Tensor:
        return self.projection.level_counts(x)

    def distance(self, network: Network, total: ClassSums, relative: bool = False) -> Distance:
        """Fit the distance from the sum of the replies."""
        gram = symmetric(total.gram, self.blocks(network, total.sums.shape[1]))
        inputs = network.schema.encoder.distance_inputs
        return fit_distance(total.counts, total.sums, gram, inputs, relative, self.projection, total.level_counts)


def projection_for(network: Network) -> Projection:
    """Return the projection that a new model with this network gets."""
    encoder, weights = network.schema.encoder, network.layout.trainable
    return Projection.choose(encoder.distance_inputs, encoder.category_spans, weights, encoder.pretrained is not None)

"""The class sums and the Gram matrix of the last layer's input, from which `one-round` solves for that layer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.models.posterior import Sampler
from feduq.statistics.vector_sums import VectorSums

_FARTHEST = 10.0  # standard deviations of a numeric target, so that a wild one cannot decide a fit by least squares


@dataclass(frozen=True)
class HeadSums(VectorSums):
    """Sums the features as the last layer gets them. In regression, the encoded target is one more entry at the end."""

    def vectors(self, sampler: Sampler, x: Tensor, y: Tensor) -> Tensor:
        features = sampler.with_features(x)[1].cpu().double()
        if sampler.network.schema.classes:
            return features
        return torch.column_stack([features, y.cpu().double().clamp(-_FARTHEST, _FARTHEST)])

"""Random Fourier features (Rahimi and Recht), whose products approximate a mixture of Gaussian kernels.

They are no part of the weights. Every worker and every saved model makes them again from one fixed seed, so they
cost no traffic, and the way in which they are made belongs to the saved-model format.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from feduq.data.rows import Array
from feduq.errors import FeduqError

_LARGEST = 2**26  # inputs times features
# Each feature has its own length scale, as a multiple of the norm of a standardised row.
_SHORTEST, _LONGEST = 0.25, 2.0
_GAIN = 4.0  # the norm of a row's features, at which the default rate suits the linear layer


class FourierFeatures(nn.Module):
    """A layer without weights that maps [N, inputs] to the cosines of fixed random projections, [N, features]."""

    def __init__(self, inputs: int, features: int) -> None:
        super().__init__()
        if inputs * features > _LARGEST:
            raise FeduqError(f"kernel takes at most {_LARGEST:,} inputs times width. Lower width, or use mlp or cnn.")
        self.inputs, self.features = inputs, features

    def forward(self, x: Tensor) -> Tensor:
        frequencies, phases = (torch.from_numpy(part).to(x.device) for part in _waves(self.inputs, self.features))
        with torch.autocast(x.device.type, enabled=False):  # a phase needs more digits than bfloat16 has
            return (x @ frequencies + phases).cos() * (_GAIN * math.sqrt(2 / self.features))


@lru_cache(2)
def _waves(inputs: int, features: int) -> tuple[Array, Array]:
    """Make the frequencies [inputs, features] and the phases [features].

    The normal values are Box and Muller's transform of raw bits, since numpy promises to keep those the same.
    """
    bits = np.random.PCG64(0)

    def uniform(*shape: int) -> Array:
        return ((bits.random_raw(shape) >> 12) + 0.5) / 2**52

    normal = np.sqrt(-2 * np.log(uniform(inputs, features))) * np.cos(2 * np.pi * uniform(inputs, features))
    scales = np.geomspace(_SHORTEST, _LONGEST, features) * math.sqrt(inputs)
    return (normal / scales).astype("f"), (2 * np.pi * uniform(features)).astype("f")

"""The vectors that the Mahalanobis distance is taken on, and the packing of their matrices."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

WIDEST = 2048  # features, and inputs, past which they are always folded
_LEAST_WIDTH, _LEAST_BESIDE_LAYERS = 384, 320  # the inner layers take a part of the traffic
_MANY_INPUTS = 512
_FEW_LEVELS = 64  # a category with no more is never counted

Span = tuple[int, int]  # the start and the end of a column's inputs


@dataclass(frozen=True)
class Projection:
    """How a row's features and inputs become a vector. The defaults are those of saved format 1."""

    width: int = WIDEST  # that the normalised features are folded onto
    counted: tuple[Span, ...] = ()  # one-hot columns that stay out of the vector, since their levels are only counted
    layers: bool = False  # the network's inner layers get distances too

    def __post_init__(self) -> None:
        """Raise ValueError for a width or spans out of range, so that a site rejects a request with them."""
        ends = [0, *chain.from_iterable(self.counted)]
        if not 0 < self.width <= WIDEST or ends != sorted(ends) or any(start == end for start, end in self.counted):
            raise ValueError("the projection is out of range")

    @staticmethod
    def choose(
        inputs: int, categories: Sequence[Span], weights: int, backbone: bool, layers: bool = False
    ) -> "Projection":
        """Return the projection for a new model. Its widest `categories` are counted, until few `inputs` remain.

        The features stay as wide as they can while their triangles send no more than the trainable `weights` do in
        calibration. A backbone's are not narrowed.
        """
        counted = []
        for start, end in sorted(categories, key=lambda span: span[0] - span[1]):
            if inputs > _MANY_INPUTS and end - start > _FEW_LEVELS:
                counted.append((start, end))
                inputs -= end - start
        width = min(WIDEST, max(_LEAST_BESIDE_LAYERS if layers else _LEAST_WIDTH, math.isqrt(2 * weights)))
        return Projection(WIDEST if backbone else width, tuple(sorted(counted)), layers)

    def vectors(self, features: Tensor, x: Tensor, inputs: int) -> Tensor:
        """Return the vectors [N, D] in float64.

        They are the last layer's input `features`, normalised, followed by the first `inputs` of the network's input
        `x` without those that are counted.
        """
        normalised = folded(F.normalize(folded(features, WIDEST), dim=1, eps=1e-30), self.width)
        ends = [0, *chain.from_iterable(self.counted), inputs]
        kept = [x[:, start:end] for start, end in zip(ends[::2], ends[1::2], strict=True) if start < end]
        return torch.cat([normalised, folded(torch.cat(kept, 1), WIDEST)], 1) if kept else normalised

    def level_counts(self, x: Tensor) -> Tensor:
        """Return how many rows of the network's input have each level of the counted columns, [levels]."""
        counts = [x[:, start:end].sum(0).cpu().long() for start, end in self.counted]
        return torch.cat([torch.zeros(0, dtype=torch.int64), *counts])

    def is_counted(self, inputs: int) -> Tensor:
        """Return a mask [inputs] of the counted inputs."""
        mask = torch.zeros(inputs, dtype=torch.bool)
        for start, end in self.counted:
            mask[start:end] = True
        return mask

    def input_entries(self, inputs: int) -> int:
        """Return how many entries at the end of a vector hold the inputs."""
        return min(inputs - sum(end - start for start, end in self.counted), WIDEST)


UNPROJECTED = Projection()


def folded(values: Tensor, width: int) -> Tensor:
    """Return values [N, D] in float64 on the CPU. Wider rows are folded: value i is added to entry i mod `width`.

    That is feature hashing without signs.
    """
    values = values.cpu().double()
    if values.shape[1] <= width:
        return values
    return F.pad(values, (0, -values.shape[1] % width)).unflatten(1, (-1, width)).sum(1)


def packed(blocks: Iterable[Tensor]) -> Tensor:
    """Return the lower triangles of square matrices, row by row and end to end."""
    return torch.cat([block.masked_select(_lower(len(block))) for block in blocks])


def triangular(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the lower triangular matrix, in float64, whose diagonal blocks of these sizes were `packed`."""
    mask = torch.block_diag(*map(_lower, sizes))
    return torch.zeros(mask.shape, dtype=torch.float64).masked_scatter_(mask, values.double())


def symmetric(values: Tensor, sizes: Sequence[int]) -> Tensor:
    """Return the symmetric matrix, in float64, whose diagonal blocks of these sizes were `packed`."""
    lower = triangular(values, sizes)
    return lower + lower.tril(-1).T


def _lower(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).tril_()

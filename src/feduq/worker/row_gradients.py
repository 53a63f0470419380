"""The gradients of single rows, and their clipped sum."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

_RUN = 2**16  # squares that are added in one go, since a long sum in float32 loses its small terms


class RowGradients(NamedTuple):
    """One weight's gradient for each row: `left` [rows, size], or the outer product of `left` and `right`."""

    left: Tensor
    right: Tensor | None = None

    def squares(self) -> Tensor:
        squares = squared_norms(self.left)
        return squares if self.right is None else squares * squared_norms(self.right)

    def of(self, rows: Tensor) -> "RowGradients":
        return RowGradients(self.left[rows], None if self.right is None else self.right[rows])

    def weighted_sum(self, factors: Tensor) -> Tensor:
        return factors @ self.left if self.right is None else ((self.left.T * factors) @ self.right).flatten()


def squared_norms(values: Tensor) -> Tensor:
    """Return the squared norms along the last dimension, which underflow cannot make too small.

    A square below the smallest normal float may be lost, and yet count once a huge factor multiplies it. So each is
    taken to be that much larger. A norm past 1e19 gives infinity, which keeps the clipping factors from underflowing.
    """
    if (size := values.shape[-1]) > _RUN:
        return torch.stack([*map(squared_norms, values.split(_RUN, -1))]).sum(0)
    return torch.linalg.vector_norm(values, dim=-1).square_().add_(size * torch.finfo(values.dtype).tiny)


def clipped_sum(gradients: Sequence[RowGradients], clip: float) -> Tensor:
    """Clip each row's gradient to the norm `clip`, and return their sum as one vector [trainable].

    A row's norm is over all weights. A row whose squared norm is not finite counts as zero.
    """
    norms = torch.stack([part.squares() for part in gradients]).sum(0).sqrt_()
    if not (sound := norms.isfinite()).all():
        gradients, norms = [part.of(sound) for part in gradients], norms[sound]
    factors = clip / norms.clamp(min=clip)
    return torch.cat([part.weighted_sum(factors) for part in gradients])


def dense(gradients: RowGradients) -> Tensor:
    """Return the rows' gradients as [rows, size]."""
    left, right = gradients
    return left if right is None else (left[:, :, None] * right[:, None]).flatten(1)


def without_in_place(module: nn.Module) -> nn.Module:
    """Stop the module's layers from overwriting their input, whose gradient is needed, and return it."""
    for layer in module.modules():
        if getattr(layer, "inplace", False):
            layer.inplace = False  # type: ignore[assignment]
    return module

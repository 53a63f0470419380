"""The gradients of single rows, and their clipped sum."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from feduq.schema.schema import Schema
from feduq.worker.engine import Loss


class RowGradients(NamedTuple):
    """One weight's gradient for each row: `left` [rows, size], or the outer product of `left` and `right`."""

    left: Tensor
    right: Tensor | None = None

    def norms(self) -> Tensor:
        norms = torch.linalg.vector_norm(self.left, dim=1)
        return norms if self.right is None else norms * torch.linalg.vector_norm(self.right, dim=1)

    def of(self, rows: Tensor) -> "RowGradients":
        return RowGradients(self.left[rows], None if self.right is None else self.right[rows])

    def weighted_sum(self, factors: Tensor) -> Tensor:
        return factors @ self.left if self.right is None else ((self.left.T * factors) @ self.right).flatten()


def clipped_sum(gradients: Sequence[RowGradients], clip: float) -> Tensor:
    """Clip each row's gradient to the norm `clip`, and return their sum as one vector [trainable].

    A row's norm is over all weights. A row that is not finite counts as zero.
    """
    norms = torch.stack([part.norms() for part in gradients]).norm(dim=0)
    if not (sound := norms.isfinite()).all():
        gradients, norms = [part.of(sound) for part in gradients], norms[sound]
    factors = clip / norms.clamp(min=clip)
    return torch.cat([part.weighted_sum(factors) for part in gradients])


def ignoring_unknown_labels(losses: Loss, schema: Schema) -> Loss:
    """Return a loss function under which a row whose label is no class has a gradient of zero.

    Such a row still takes the same path as the others.
    """
    return (lambda outputs, y: losses(outputs, y.clamp(min=0)) * (y >= 0)) if schema.classes else losses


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

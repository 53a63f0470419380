"""Packing block-diagonal matrices that are symmetric or triangular, so that only their lower triangles travel."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor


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

"""The Mahalanobis distance to the nearest class mean (Lee et al.), from sums and one Gram matrix.

It is taken on the L2-normalised input of the last layer. A network can map an absurd row of a table onto
familiar features, so there the standardised input counts as well, with the same weight in all.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.federation.protocol import Statistic
from feduq.schema.schema import Schema

_WIDEST = 2048  # a wider vector is folded onto this many entries, which bounds the Gram matrix
_LEAST_SHRINKAGE = 1e-3


@dataclass(frozen=True)
class Distance:
    whitening: Tensor  # [D, D]
    means: Tensor  # [classes with rows, D], whitened

    def __call__(self, vectors: Tensor) -> Tensor:
        return torch.cdist(vectors @ self.whitening, self.means).amin(1)


def as_vectors(features: Tensor, x: Tensor, schema: Schema) -> Tensor:
    """[N, D] in float64 on the CPU, from the last layer's input and the network's."""
    parts = [F.normalize(_folded(features), dim=1, eps=1e-30)]
    return torch.cat([*parts, _folded(x)], 1) if _input_width(schema) else parts[0]


def class_sums(vectors: Tensor, y: Tensor, schema: Schema) -> Statistic:
    """Regression has one Gaussian for all rows."""
    classes = max(1, len(schema.classes))
    y = torch.zeros(len(y), dtype=torch.int64) if schema.regression else y.cpu()
    sums = vectors.new_zeros(classes, vectors.shape[1]).index_add_(0, y, vectors)
    return {"counts": torch.bincount(y, minlength=classes), "sums": sums, "gram": vectors.T @ vectors}


def fit_distance(total: Statistic, schema: Schema) -> Distance:
    seen = total["counts"] > 0
    counts, sums = total["counts"][seen], total["sums"][seen]
    means, rows = sums / counts[:, None], int(counts.sum())
    covariance = (total["gram"] - means.T @ sums) / rows  # about each row's own class mean
    cut = len(covariance) - _input_width(schema)
    blocks = [_whitening(covariance[:cut, :cut], rows)]
    if _input_width(schema):
        blocks.append(_whitening(covariance[cut:, cut:], rows) * (cut / _input_width(schema)) ** 0.5)
    whitening = torch.block_diag(*blocks)
    return Distance(whitening, means @ whitening)


def _whitening(covariance: Tensor, rows: int) -> Tensor:
    """Shrunk toward a sphere, the more so the fewer rows there are for each dimension."""
    values, vectors = torch.linalg.eigh(covariance)
    shrinkage = max(_LEAST_SHRINKAGE, len(values) / (len(values) + rows))
    values = (1 - shrinkage) * values.clamp(min=0) + shrinkage * values.mean().clamp(min=1e-12)
    return vectors * values.rsqrt()


def _input_width(schema: Schema) -> int:
    standardised = schema.kind == "table" or (len(schema.shape) == 1 and bool(schema.mean))
    return min(schema.shape[0], _WIDEST) if standardised else 0


def _folded(values: Tensor) -> Tensor:
    values = values.cpu().double()
    if values.shape[1] <= _WIDEST:
        return values
    return F.pad(values, (0, -values.shape[1] % _WIDEST)).unflatten(1, (-1, _WIDEST)).sum(1)

"""The Mahalanobis distance to the nearest class mean (Lee et al.), from sums and one Gram matrix.

It is taken on the L2-normalised input of the last layer. A network can map an absurd row of a table onto
familiar features, so there the standardised input counts as well, with the same weight in all.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDEST = 2048  # a wider vector is folded onto this many entries, which bounds the Gram matrix
_LEAST_SHRINKAGE = 1e-3
LARGEST_LOG = 700.0


@dataclass(frozen=True)
class Distance:
    """A fitted Mahalanobis distance. A call maps vectors [N, D] to their distances from the nearest class mean, [N]."""

    whitening: Tensor  # [D, D]
    means: Tensor  # [classes with rows, D], whitened
    # For the relative distance (Ren et al. 2021), the whitening [F, F] and the mean [F] of all rows' features.
    overall_whitening: Tensor | None = None
    overall_mean: Tensor | None = None

    def __call__(self, vectors: Tensor) -> Tensor:
        """The relative distance δ is a difference of squares, and is given as exp(δ / F) so that it is positive."""
        nearest = torch.cdist(vectors @ self.whitening, self.means).amin(1)
        if self.overall_whitening is None or self.overall_mean is None:
            return nearest
        width = len(self.overall_mean)
        overall = ((vectors[:, :width] - self.overall_mean) @ self.overall_whitening).square().sum(1)
        return ((nearest.square() - overall) / width).clamp(max=LARGEST_LOG).exp()

    def shares(self, vectors: Tensor, inputs: int) -> Tensor:
        """Return each input's part of the squared distance, [N, inputs], for vectors that end in that many inputs."""
        whitened = vectors @ self.whitening
        offsets = whitened - self.means[torch.cdist(whitened, self.means).argmin(1)]
        return self._of_inputs(self._unwhitened(offsets) * (offsets @ self.whitening.T), inputs)

    def mean_inputs(self, inputs: int) -> Tensor:
        """Return the mean of the classes' mean inputs, [inputs]."""
        return self._of_inputs(self._unwhitened(self.means.mean(0, keepdim=True)), inputs)[0]

    def _unwhitened(self, whitened: Tensor) -> Tensor:
        """Undo the whitening, whose columns are orthogonal."""
        return whitened / self.whitening.square().sum(0) @ self.whitening.T

    @staticmethod
    def _of_inputs(values: Tensor, inputs: int) -> Tensor:
        """Return the entries of vectors [N, D] that belong to the inputs. Folded inputs share one."""
        return values[:, -min(inputs, _WIDEST) :][:, torch.arange(inputs) % _WIDEST]


def as_vectors(features: Tensor, x: Tensor, inputs: int) -> Tensor:
    """Return the vectors that distances are taken on, [N, D] in float64.

    They are the last layer's input `features`, normalised, followed by the first `inputs` of the network's input `x`.
    """
    normalised = F.normalize(_folded(features), dim=1, eps=1e-30)
    return torch.cat([normalised, _folded(x[:, :inputs])], 1) if inputs else normalised


def distance_from_middle(width: int, inputs: int, columns: int) -> Distance | None:
    """Return a distance that rests on no rows: the root mean square of a table's `inputs` over its `columns`.

    A declared range is scaled about its middle. `width` is that of the vectors. Folded inputs give None.
    """
    if inputs > _WIDEST:
        return None
    whitening = torch.eye(width, dtype=torch.float64)[:, width - inputs :] / columns**0.5
    return Distance(whitening, whitening.new_zeros(1, inputs))


def fit_distance(counts: Tensor, sums: Tensor, gram: Tensor, inputs: int, relative: bool = False) -> Distance:
    """Fit the distance from each class's row count [K] and vector sum [K, D], and the Gram matrix [D, D].

    The vectors end in `inputs` values of the network's input, which are whitened apart from the features. With
    `relative`, the distance under one Gaussian over all rows is taken off.
    """
    counts, sums, inputs = counts[counts > 0], sums[counts > 0], min(inputs, _WIDEST)
    means, rows = sums / counts[:, None], int(counts.sum())
    covariance = (gram - means.T @ sums) / rows  # about each row's own class mean
    cut = len(covariance) - inputs
    blocks = [_whitening(covariance[:cut, :cut], rows)]
    if inputs:
        blocks.append(_whitening(covariance[cut:, cut:], rows) * (cut / inputs) ** 0.5)
    whitening = torch.block_diag(*blocks)
    if not relative:
        return Distance(whitening, means @ whitening)
    mean = sums[:, :cut].sum(0) / rows
    overall = _whitening(gram[:cut, :cut] / rows - torch.outer(mean, mean), rows)
    return Distance(whitening, means @ whitening, overall, mean)


def _whitening(covariance: Tensor, rows: int) -> Tensor:
    """Return the whitening matrix of a covariance [D, D].

    The covariance is first shrunk toward a sphere, the more so the fewer rows there are for each dimension.
    """
    values, vectors = torch.linalg.eigh(covariance)
    shrinkage = max(_LEAST_SHRINKAGE, len(values) / (len(values) + rows))
    values = (1 - shrinkage) * values.clamp(min=0) + shrinkage * values.mean().clamp(min=1e-12)
    return vectors * values.rsqrt()


def _folded(values: Tensor) -> Tensor:
    """Return values [N, D] in float64 on the CPU. Rows wider than `_WIDEST` are cut into pieces that are added up."""
    values = values.cpu().double()
    if values.shape[1] <= _WIDEST:
        return values
    return F.pad(values, (0, -values.shape[1] % _WIDEST)).unflatten(1, (-1, _WIDEST)).sum(1)

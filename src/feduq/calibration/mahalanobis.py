"""The Mahalanobis distance to the nearest class mean (Lee et al.), from sums and one Gram matrix.

It is taken on the L2-normalised input of the last layer. A network can map an absurd row of a table onto
familiar features, so there the standardised input counts as well, with the same weight in all.

Under a Gaussian, the squared distance is 2 log(highest density / the row's density). A category with too many levels
for a Gram matrix adds the same of its counts: 2 log(the commonest level's rows / the rows of the row's level).
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.calibration.projection import UNPROJECTED, WIDEST, Projection, packed, triangular

_LEAST_SHRINKAGE = 1e-3
_LEAST_SPREAD = 0.01  # of the mean one
_LARGEST_LOG = 700.0


@dataclass(frozen=True)
class Distance:
    """A fitted Mahalanobis distance. A call maps `vectors` [N, D] to their distances from the nearest class mean, [N].

    A factor is a triangular whitening, `packed` in float32. Without `blocks` it is a matrix with orthogonal columns.
    """

    factor: Tensor
    means: Tensor  # [classes with rows, D], whitened
    # For the relative distance (Ren et al. 2021), the factor and the mean [F] of all rows' features.
    overall_factor: Tensor | None = None
    overall_mean: Tensor | None = None
    blocks: tuple[int, ...] = ()  # the sizes of the factor's: the features, the inputs, and 1 for each counted column
    projection: Projection = UNPROJECTED
    level_counts: Tensor | None = None  # [levels] of the counted columns
    rows: int = 0  # that it was fitted on
    class_rows: Tensor | None = None  # of each mean, or in proportion to them

    def __post_init__(self) -> None:
        """Raise ValueError for blocks that are not the factor's, so that a site rejects a request with them."""
        entries = sum(size * (size + 1) // 2 for size in self.blocks)
        if self.blocks and (min(self.blocks) < 0 or sum(self.blocks) > 4 * WIDEST or self.factor.shape != (entries,)):
            raise ValueError("the blocks do not fit the factor")

    def __call__(self, vectors: Tensor) -> Tensor:
        """The relative distance δ is a difference of squares, and is given as exp(δ / F) so that it is positive."""
        whitened, means = vectors @ self.whitening, self.means
        # The square is expanded, so that no [N, classes, D] is made. ONNX has no `cdist`.
        beyond = (means.square().sum(1) - 2 * (whitened @ means.T)).amin(1)
        squared = (whitened.square().sum(1) + beyond).clamp(min=0)
        if self.overall_whitening is None or self.overall_mean is None:
            return squared.sqrt()
        width = len(self.overall_mean)
        overall = ((vectors[:, :width] - self.overall_mean) @ self.overall_whitening).square().sum(1)
        return ((squared - overall) / width).clamp(max=_LARGEST_LOG).exp()

    @cached_property
    def whitening(self) -> Tensor:
        """The matrix [D, D] that makes the vectors' covariance about their class means a sphere."""
        return triangular(self.factor, self.blocks) if self.blocks else self.factor

    @cached_property
    def overall_whitening(self) -> Tensor | None:
        """The same for all rows' features about their mean, [F, F], if the distance is relative."""
        if self.overall_factor is None or not self.blocks:
            return self.overall_factor
        return triangular(self.overall_factor, self.blocks[:1])

    def vectors(self, features: Tensor, x: Tensor, inputs: int) -> Tensor:
        """Return the projection's vectors, followed by the root of each counted column's term: [N, D] in float64."""
        vectors = self.projection.vectors(features, x, inputs)
        terms = [
            (logs.max() - x[:, start:end].cpu() @ logs[:, None]).clamp(min=0).double().sqrt()
            for (start, end), logs in zip(self.projection.counted, self._log_counts(), strict=True)
        ]
        return torch.cat([vectors, *terms], 1) if terms else vectors

    def shares(self, vectors: Tensor, inputs: int) -> Tensor:
        """Return each input's part of the squared distance, [N, inputs]. A counted column's is at its first input."""
        whitened = vectors @ self.whitening
        offsets = whitened - self.means[torch.cdist(whitened, self.means).argmin(1)]
        parts = self._unwhitened(offsets) * (offsets @ self.whitening.T)
        result, counted = self._of_inputs(parts, inputs), self.projection.counted
        for place, (start, _) in enumerate(counted, -len(counted)):
            result[:, start] = parts[:, place]
        return result

    def mean_inputs(self, inputs: int) -> Tensor:
        """Return each input's mean over all rows, [inputs]. Without `class_rows` all classes count the same."""
        weights = torch.ones(len(self.means)).double() if self.class_rows is None else self.class_rows.double()
        result = self._of_inputs(self._unwhitened((weights / weights.sum())[None] @ self.means), inputs)[0]
        if self.level_counts is not None:
            result[self.projection.is_counted(inputs)] = self.level_counts.double() / self.rows
        return result

    def input_variances(self, inputs: int, rows: float) -> Tensor:
        """Return each input's variance about the class means, [inputs], from a fit on about that many rows.

        A counted input has 0.
        """
        entries, size = self.projection.input_entries(inputs), len(self.whitening)
        end = size - len(self.projection.counted)
        variances = self._unwhitened(torch.eye(size, dtype=torch.float64)[end - entries : end]).square().sum(0)
        if entries:
            variances *= (end - entries) / entries  # the inputs' weight
            shrinkage, mean = entries / (entries + rows), variances.sum() / entries
            # The rows are known only roughly, and so a variance far below the others' is lost in the shrinkage.
            variances = ((variances - shrinkage * mean) / (1 - shrinkage)).clamp(min=(0.1 * shrinkage + 1e-3) * mean)
        return self._of_inputs(variances[None], inputs)[0]

    def _log_counts(self) -> list[Tensor]:
        """Return for each counted column 2 log(1 + rows) of its levels, in float32 as the network's input is."""
        sizes = [end - start for start, end in self.projection.counted]
        return [] if self.level_counts is None else list((2 * self.level_counts.float().log1p()).split(sizes))

    def _unwhitened(self, whitened: Tensor) -> Tensor:
        if self.blocks:
            return torch.as_tensor(torch.linalg.solve_triangular(self.whitening, whitened, upper=False, left=False))
        return whitened / self.whitening.square().sum(0) @ self.whitening.T

    def _of_inputs(self, values: Tensor, inputs: int) -> Tensor:
        """Return the entries of vectors [N, D] by input, [N, inputs]. Folded ones share one. Counted ones get 0."""
        kept, result = ~self.projection.is_counted(inputs), values.new_zeros(len(values), inputs)
        first = values.shape[1] - len(self.projection.counted) - self.projection.input_entries(inputs)
        result[:, kept] = values[:, first + torch.arange(int(kept.sum())) % WIDEST]
        return result


def distance_from_middle(width: int, inputs: int, columns: int) -> Distance | None:
    """Return a distance that rests on no rows: the root mean square of a table's `inputs` over its `columns`.

    A declared range is scaled about its middle. `width` is that of the vectors. Folded inputs give None.
    """
    if inputs > WIDEST:
        return None
    whitening = torch.eye(width, dtype=torch.float64)[:, width - inputs :] / columns**0.5
    return Distance(whitening, whitening.new_zeros(1, inputs))


def fit_distance(
    counts: Tensor,
    sums: Tensor,
    gram: Tensor,
    inputs: int,
    relative: bool = False,
    projection: Projection = UNPROJECTED,
    level_counts: Tensor | None = None,
) -> Distance:
    """Fit the distance from each class's row count [K] and vector sum [K, D], and the Gram matrix [D, D].

    The projection's vectors end in what it keeps of `inputs` values of the network's input, which are whitened apart
    from the features. With `relative`, the distance under one Gaussian over all rows is taken off.
    """
    counts, sums, entries = counts[counts > 0], sums[counts > 0], projection.input_entries(inputs)
    means, rows, counted = sums / counts[:, None], int(counts.sum()), len(projection.counted)
    covariance = (gram - means.T @ sums) / rows  # about each row's own class mean
    cut = len(covariance) - entries
    blocks = [_whitening(covariance[:cut, :cut], rows)]
    if entries:
        blocks.append(_whitening(covariance[cut:, cut:], rows) * (cut / entries) ** 0.5)
    blocks += [gram.new_full((1, 1), (cut / (entries + counted)) ** 0.5) for _ in range(counted)]
    factor, sizes = packed(blocks).float(), tuple(map(len, blocks))
    overall = mean = None
    if relative:
        mean = sums[:, :cut].sum(0) / rows
        overall = packed([_whitening(gram[:cut, :cut] / rows - torch.outer(mean, mean), rows)]).float()
    whitened = F.pad(means, (0, counted)) @ triangular(factor, sizes)
    levels = level_counts if counted else None
    return Distance(factor, whitened, overall, mean, sizes, projection, levels, rows, counts)


def fit_layer_distance(counts: Tensor, sums: Tensor, gram: Tensor, flat: bool = False) -> Distance:
    """Fit the distance on values that have different units, and so are standardised before the shrinkage.

    `flat` values are single units or pixels. One that is nearly always 0 is not scaled up, or the few ordinary rows
    that move it would use up the false alarms.
    """
    rows = counts.sum()
    spread = (gram.diagonal() / rows - (sums.sum(0) / rows).square()).clamp(min=0).sqrt()
    spread = spread.clamp(min=(1 if flat else _LEAST_SPREAD) * float(spread.mean()) + 1e-12)
    fitted = fit_distance(counts, sums / spread, gram / torch.outer(spread, spread), 0)
    factor = packed([fitted.whitening / spread[:, None]]).float()
    means = (sums / counts[:, None])[counts > 0] @ triangular(factor, fitted.blocks)
    return Distance(factor, means, blocks=fitted.blocks)


def _whitening(covariance: Tensor, rows: int) -> Tensor:
    """Return the lower triangular whitening matrix of a covariance [D, D].

    The covariance is first shrunk toward a sphere, the more so the fewer rows there are for each dimension.
    """
    values, vectors = torch.linalg.eigh(covariance)
    shrinkage = max(_LEAST_SHRINKAGE, len(values) / (len(values) + rows))
    values = (1 - shrinkage) * values.clamp(min=0) + shrinkage * values.mean().clamp(min=1e-12)
    # A whitening stays one under any rotation, and QR finds the rotation that makes it triangular.
    return torch.as_tensor(torch.linalg.qr((vectors * values.rsqrt()).T, "r").R.T)

"""The map from a model's raw answers to calibrated ones, and the ways to fit it.

Probabilities get a slope and an intercept (Cox 1958), with more than two classes an intercept for each. Priors pull
them toward no change, so that few rows do little harm. Newton's method finds them. Workers sum its terms at each slope
of a grid, so that one step from the best of those is usually enough.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


def double(value: float | Sequence[float]) -> Tensor:
    """Return a constant as a float64 tensor. Export to ONNX would round a Python float to float32."""
    return torch.tensor(value, dtype=torch.float64)


_TINY = double(torch.finfo(torch.float64).tiny)


@dataclass(frozen=True)
class Scaling:
    """A temperature T and a bias for each of the K outputs. An empty bias is zero.

    Probabilities become softmax(log p̄ / T + bias). In regression the mean becomes mean / T + bias[0], and the standard
    deviation is multiplied by exp(bias[1]).
    """

    temperature: float = 1.0
    bias: tuple[float, ...] = ()

    def logits(self, probabilities: Tensor) -> Tensor:
        """Return the logits of the calibrated probabilities, [N, K], from the raw ones."""
        return logs(probabilities) / double(self.temperature) + self._bias

    def undone(self, probabilities: Tensor) -> Tensor:
        """Return the raw probabilities [N, K] that calibrated ones came from."""
        return ((logs(probabilities) - self._bias) * self.temperature).softmax(-1)

    def then(self, slope: float, shift: Sequence[float] = ()) -> "Scaling":
        """Return the scaling whose logits are `slope` times those of this one, plus `shift`."""
        bias = self._bias * slope + Scaling(bias=tuple(shift))._bias
        return Scaling(self.temperature / slope, tuple(bias.tolist()) if self.bias or shift else ())

    def gaussian(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the calibrated means and standard deviations [N] of a regression."""
        shift, stretch = self._bias.expand(2)
        return mean / double(self.temperature) + shift, std * stretch.exp()

    @property
    def _bias(self) -> Tensor:
        return double(self.bias or (0.0,))


def logs(probabilities: Tensor) -> Tensor:
    """Return the logarithms. A value of 0 counts as the smallest float64, so that the result is finite."""
    return probabilities.maximum(_TINY).log()


# The priors' scales. That of the intercept is in log-odds, or in standard deviations of the target.
_SLOPE_STD, _INTERCEPT_STD = 0.25, 1.0
_LEAST_SLOPE = 0.02  # at 0 or below, the order of the risks would be lost
SLOPES = tuple(2 ** (step / 4) for step in range(-20, 21))
_MOST_PASSES = 40
_NEAR = 0.3  # a step that moves the log-odds by less leaves the mean risk within about half a point of its optimum
_WILD_ERROR = 8  # predicted standard deviations, or median errors if those are larger
_PRIOR_ROWS = 5  # that a regression's own standard deviations count for


@dataclass(frozen=True)
class LogLoss:
    """The summed log loss of some rows at G slopes, with its derivatives in a further slope and in B biases."""

    loss: Tensor  # [G]
    gradient: Tensor  # [G, 1 + B], where B is the number of classes, or 0
    hessian: Tensor  # [G, 1 + B, 1 + B]
    counts: Tensor  # [K] rows of each class
    independent: float  # the rows that they are worth


def log_loss(
    logits: Tensor, y: Tensor, weights: Tensor | None = None, slopes: Sequence[float] = (1.0,), biases: bool = True
) -> LogLoss:
    """Sum the loss of logits [N, K], times each of the slopes, against the classes y [N] with their weights [N]."""
    parts, labels = [], F.one_hot(y, logits.shape[1])
    weights = logits.new_ones(len(y), 1) if weights is None else weights[:, None]
    true = labels * weights
    for some in double(slopes).split(max(1, 2**20 // max(1, logits.numel()))):
        log_p = (some[:, None, None] * logits).log_softmax(2)  # [slopes, N, K]
        p = log_p.exp()
        centred, weighted = log_p - (p * log_p).sum(2, keepdim=True), p * weights
        gradient = -(true * centred).sum((1, 2))[:, None]
        hessian = (weighted * centred**2).sum((1, 2))[:, None, None]
        if biases:
            gradient = torch.cat([gradient, (weighted - true).sum(1)], 1)
            first = torch.cat([hessian[:, 0], (weighted * centred).sum(1)], 1)
            hessian = F.pad(weighted.sum(1).diag_embed() - weighted.mT @ p, (1, 0, 1, 0))
            hessian[:, 0] = hessian[:, :, 0] = first
        parts.append((-(true * log_p).sum((1, 2)), gradient, hessian))
    loss, gradient, hessian = map(torch.cat, zip(*parts, strict=True))
    return LogLoss(loss, gradient, hessian, labels.sum(0), float(len(y)))


def recalibrate_probabilities(
    total: Callable[[Scaling], LogLoss], start: Scaling, grid: LogLoss | None = None, counts: Sequence[int] = ()
) -> Scaling:
    """Return the scaling of the highest posterior density, by Newton's method from `start`.

    `total` gives the loss of all rows under a scaling, and is called about five times. With `grid`, the loss under
    `start` at each of `SLOPES`, it is seldom called at all. If the rows are a sample of others, whose `counts` of each
    class are known, the intercepts are corrected for the sample's shares. That takes most chance out of the mean risk.
    """
    sums, slopes = (grid, SLOPES) if grid else (total(start), (1.0,))
    size, weight = sums.gradient.shape[1], sums.independent / max(1, int(sums.counts.sum()))
    prior = F.pad(double([1.0]), (0, size - 1))
    points = double(slopes)[:, None] * prior
    if counts and size > 1:
        expected = double(counts) * sums.counts.sum() / sum(counts)
        prior[1:] = ((sums.counts + 0.5) / (expected + 0.5)).log()
        prior[1:] -= prior[1:].mean()
    best, least = prior, math.inf
    for _ in range(_MOST_PASSES):
        losses = weight * sums.loss + _penalty(points - prior)
        point = points[at := int(losses.argmin())]
        if not losses[at] <= least:
            point = (point + best) / 2
        else:
            best, least, hessian = point, float(losses[at]), weight * sums.hessian[at]
            step, gain = _newton_step(point, prior, weight * sums.gradient[at], hessian)
            point = point * (1 - step[0]) - F.pad(step[1:], (1, 0))
            near = size == 1 or step @ hessian @ step <= _NEAR**2 * hessian[1:, 1:].trace() / 2
            if gain < 1e-3 or (grid and near):
                best = point
                break
        sums, points = total(start.then(float(point[0]), point[1:].tolist())), point[None]
    return start.then(float(best[0]), (best - prior)[1:].tolist())


def _penalty(changes: Tensor) -> Tensor:
    """Return the priors' negative log-density, [G], for changes of the slope and the biases, [G, 1 + B].

    The slope's is Student's t with three degrees of freedom, since a network can be ten times too sure or too unsure.
    Log-odds are the difference of two biases, so each has half of the intercept's variance.
    """
    return 2 * (changes[:, 0] / (2 * _SLOPE_STD)).square().log1p() + (changes[:, 1:] / _INTERCEPT_STD).square().sum(1)


def _newton_step(point: Tensor, prior: Tensor, gradient: Tensor, hessian: Tensor) -> tuple[Tensor, float]:
    """Return the step (a, b) that makes `point` (1 − a) × point − (0, b), and twice the gain that it promises."""
    precision = torch.full_like(point, 2 * _INTERCEPT_STD**-2)
    precision[0] = 1 / (_SLOPE_STD**2 + (point[0] - 1) ** 2 / 4)
    change = torch.eye(len(point), dtype=torch.float64)
    change[:, 0] = point
    gradient = gradient + change.T @ (precision * (point - prior))
    hessian = hessian + change.T @ (precision[:, None] * change)
    step = torch.linalg.solve(hessian, gradient)
    if step[0] > (most := 1 - _LEAST_SLOPE / point[0]):  # the slope stops at its bound, and the biases go on
        step[0], step[1:] = most, torch.linalg.solve(hessian[1:, 1:], gradient[1:] - hessian[1:, 0] * most)
    return step, float(step @ gradient)


def stretched(rows: int, squared_errors: float) -> Scaling:
    """Return the scaling under which a regression's standardised errors have a mean square of about 1."""
    return Scaling(bias=(0.0, math.log((squared_errors + _PRIOR_ROWS) / (rows + _PRIOR_ROWS)) / 2))


def recalibrate_gaussians(
    mean: Tensor, std: Tensor, y: Tensor, start: Scaling, target_std: float, weight: float
) -> Scaling:
    """Return the scaling of a regression's raw means and standard deviations [N] that fits the targets y [N].

    Each row counts as `weight` independent ones.
    """
    if not len(y):
        return start
    mean, std = start.gaussian(mean, std)
    # A mistyped target would decide a fit by least squares all by itself.
    offsets = (y - mean) / std
    middle = offsets.median()
    reach = _WILD_ERROR * (offsets - middle).abs().median().clamp(min=1)
    y = y.clamp(mean + (middle - reach) * std, mean + (middle + reach) * std)
    centre, errors = float(mean.mean()), y - mean
    noise = float((errors - errors.mean()).square().sum() + std.square().mean()) / len(y) / weight
    slope = 1 + float((mean - centre) @ errors / ((mean - centre).square().sum() + noise / _SLOPE_STD**2))
    slope = max(_LEAST_SLOPE, slope)
    shift = float(errors.sum()) / (len(y) + noise / (_INTERCEPT_STD * target_std) ** 2)
    squares = ((y - centre - shift - slope * (mean - centre)) / std).square()
    stretch = math.log(float(weight * squares.sum() + _PRIOR_ROWS) / (weight * len(y) + _PRIOR_ROWS)) / 2
    old_shift, old_stretch = start.bias or (0.0, 0.0)
    return Scaling(start.temperature / slope, (centre + shift + slope * (old_shift - centre), old_stretch + stretch))

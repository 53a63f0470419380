"""The map from a model's raw answers to calibrated ones, and the ways to fit it.

The held-out loss is convex in β = 1/T, for a temperature T on log p̄ (Guo et al.). Workers sum its first and second
derivative over one grid of β, so a single exchange finds the root of the first.

A temperature cannot move the mean risk, so recalibration fits a slope and an intercept (Cox 1958), with more than two
classes one for each. Gaussian priors pull them toward no change, so that few rows do little harm.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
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


GRID = torch.logspace(-1.5, 1.5, 121, dtype=torch.float64)  # of β


@dataclass(frozen=True)
class TemperatureSums:
    """The sums over held-out rows from which the temperature is found."""

    derivatives: Tensor  # [2, grid]: the loss's first and second, at each β of `GRID`
    margins: Tensor  # the true class's logit minus the largest other one
    rows: int


def logs(probabilities: Tensor) -> Tensor:
    """Return the logarithms. A value of 0 counts as the smallest float64, so that the result is finite."""
    return probabilities.maximum(_TINY).log()


def derivatives(logits: Tensor, y: Tensor) -> TemperatureSums:
    """Sum the loss's derivatives over the rows. `logits` is [N, K], and `y` [N] holds the true classes."""
    z = logits - logits.gather(1, y[:, None])
    sums = []
    for betas in GRID.split(max(1, 2**20 // max(1, z.numel()))):
        p = (betas[:, None, None] * z).softmax(-1)
        mean = (p * z).sum(-1)
        sums.append(torch.stack([mean.sum(1), (p * (z - mean[..., None]).square()).sum((1, 2))]))
    margins = -z.scatter(1, y[:, None], -torch.inf).amax(1)
    return TemperatureSums(torch.cat(sums, 1), margins.sum(), len(y))


def best_temperature(sums: TemperatureSums) -> float:
    """Return the temperature with the least loss. It is 1 without rows, or if the model is no better than chance.

    Where no held-out answer is wrong, the loss falls without end. The targets are then smoothed as Platt's are: each of
    N rows gives the share 1 / (N + 2) to its likeliest other class, which adds a constant to the slope.
    """
    (slope, curvature), grid = sums.derivatives.numpy(), GRID.numpy()
    if slope[-1] <= 0:
        slope = slope + float(sums.margins) / (sums.rows + 2)
    if not slope[0] < 0:
        return 1.0
    if slope[-1] <= 0:
        return float(1 / grid[-1])
    at = int(np.argmax(slope > 0)) - 1
    # Between two grid points, the cubic through their slopes and curvatures.
    t, width = np.linspace(0, 1, 1001), grid[at + 1] - grid[at]
    ends = (1 + 2 * t) * (1 - t) ** 2 * slope[at] + t**2 * (3 - 2 * t) * slope[at + 1]
    cubic = ends + width * t * (1 - t) * ((1 - t) * curvature[at] - t * curvature[at + 1])
    return float(1 / (grid[at] + width * np.interp(0, np.maximum.accumulate(cubic), t)))


# The priors' standard deviations. That of the intercept is in log-odds, or in standard deviations of the target.
_SLOPE_STD, _INTERCEPT_STD = 0.25, 1.0
_LEAST_SLOPE = 0.02  # at 0 or below, the order of the risks would be lost
_MOST_PASSES = 40
_WILD_ERROR = 8  # predicted standard deviations, or median errors if those are larger
_PRIOR_ROWS = 5  # that a regression's own standard deviations count for


@dataclass(frozen=True)
class LogLoss:
    """The summed log loss of some rows, with its derivatives in a slope and K biases on their logits."""

    loss: Tensor
    gradient: Tensor  # [1 + K]
    hessian: Tensor  # [1 + K, 1 + K]
    counts: Tensor  # [K] rows of each class


def log_loss(logits: Tensor, y: Tensor, weights: tuple[float, ...] = ()) -> LogLoss:
    """Sum the loss of logits [N, K] against the classes y [N], at a slope of 1 and no bias.

    With `weights`, each row counts as much as its class's weight.
    """
    classes, log_p = logits.shape[1], logits.log_softmax(1)
    weight = logits.new_tensor(weights)[y] if weights else logits.new_ones(len(y))
    p = log_p.exp()
    centred = logits - (p * logits).sum(1, keepdim=True)
    weighted, residual = weight[:, None] * p, weight[:, None] * (p - F.one_hot(y, classes))
    hessian = F.pad(torch.diag(weighted.sum(0)) - weighted.T @ p, (1, 0, 1, 0))
    hessian[0] = hessian[:, 0] = torch.cat([(weighted * centred**2).sum()[None], (weighted * centred).sum(0)])
    gradient = torch.cat([(residual * centred).sum()[None], residual.sum(0)])
    return LogLoss(weight @ F.nll_loss(log_p, y, reduction="none"), gradient, hessian, y.bincount(minlength=classes))


def recalibrate_probabilities(total: Callable[[Scaling], LogLoss], start: Scaling, classes: int) -> Scaling:
    """Return the scaling of the highest posterior density, by Newton's method from `start`.

    `total` gives the loss of all rows under a scaling. It is called about five times.
    """
    prior = F.pad(torch.ones(1, dtype=torch.float64), (0, classes))  # a slope of 1 and no bias
    # Log-odds are the difference of two biases, so each has half of the intercept's variance.
    precision = prior.new_tensor([_SLOPE_STD**-2] + [2 * _INTERCEPT_STD**-2] * classes)
    best, least, point = prior, math.inf, prior
    for _ in range(_MOST_PASSES):
        sums = total(start.then(float(point[0]), point[1:].tolist()))
        if (loss := float(sums.loss + precision @ (point - prior) ** 2 / 2)) > least:
            point = (point + best) / 2
            continue
        best, least = point, loss
        # The sums are derivatives in a change (a, b) on top of `point`, which makes it a × point + (0, b).
        change = torch.eye(1 + classes, dtype=torch.float64)
        change[:, 0] = point
        gradient = sums.gradient + change.T @ (precision * (point - prior))
        hessian = sums.hessian + change.T @ (precision[:, None] * change)
        step = torch.linalg.solve(hessian, gradient)
        if step[0] > (most := 1 - _LEAST_SLOPE / point[0]):  # the slope stops at its bound, and the biases go on
            step[0], step[1:] = most, torch.linalg.solve(hessian[1:, 1:], gradient[1:] - hessian[1:, 0] * most)
        point = point - change @ step
        if step @ gradient < 1e-3:
            best = point
            break
    return start.then(float(best[0]), best[1:].tolist())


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

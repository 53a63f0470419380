"""Regression: a mean and a log-variance of the standardised target, and prediction intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.calibration.scaling import Scaling, double, logs, recalibrate_gaussians
from feduq.calibration.statuses import Calibrated
from feduq.data.rows import Array
from feduq.errors import FeduqError
from feduq.tasks.plain_likelihoods import LeastSquares
from feduq.tasks.prediction import Prediction, present
from feduq.tasks.presentation import Figures
from feduq.tasks.task import Targets, Task, ratio

_LOG_VARIANCE = (-14.0, 14.0)  # of the standardised target
_FAR = 3.0  # standard deviations of the target, past which an error pulls no harder
_VARIANCE_SHARE = 0.125
_OUTLIER = 16.0  # a squared error of this many variances
_FARTHEST = 1000.0  # standard deviations of the target, past which it would make the loss look as if it had diverged
_LOG_RATIO, _LEAST_SHARE = 3.0, 1e-4  # on the log scale: past which an error pulls no harder, and what 0 counts as


@dataclass(frozen=True)
class Regression(Task):
    """The task of predicting a number.

    Its samples are Gaussians, each a mean and a standard deviation in the target's own unit.
    """

    name: Literal["regression"] = "regression"
    target_mean: float = 0.0
    target_std: float = 1.0
    nonnegative: bool = False  # training saw no target below 0, so no answer or bound is
    # Above 0, the target is learnt on the log scale, and this is the largest mean that is answered. The outputs are
    # then the logarithms of the mean over `target_mean`, and of the variance over the squared mean.
    log_ceiling: float = 0.0

    output_meaning = "a mean and a log-variance"
    outputs, closed_form, scaling_fit = 2, "ridge", "stretch"
    headline, headline_title, wrong_quantile = "rmse", "RMSE", 0.9
    own_metrics, own_plots = ("regression_calibration",), ("against_truth", "gaussian_reliability")

    @classmethod
    def from_targets(cls, targets: Targets) -> Self:
        mean, std = targets.mean_and_std()
        if not std > 1e-12 * abs(mean):
            raise FeduqError(f"The target is {mean:g} in every training row, so there is nothing to learn.")
        return cls(target_mean=mean, target_std=std)

    def on_linear_scale(self) -> Self:
        return replace(self, log_ceiling=0.0)

    @property
    def plain_likelihood(self) -> LeastSquares:
        return LeastSquares(self.target_mean, self.target_std)

    def truth(self, y: Array) -> Array:
        return y.astype(float)

    def encode(self, y: Array) -> Tensor:
        if self.log_ceiling:
            return torch.from_numpy(np.log((self.truth(y) / self.target_mean).clip(_LEAST_SHARE))).float()
        return torch.from_numpy((self.truth(y) - self.target_mean) / self.target_std).float()

    def corrupt(self, targets: Tensor) -> Tensor:
        return -targets

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return each row's loss, [N], which trains the mean and the variance separately.

        Under the plain Gaussian likelihood, a large variance excuses a poor mean and a small one blows the step up. So
        the mean learns by squared error alone, and the variance by the likelihood of the errors that are left, with the
        pull of an outlier capped. On the log scale the mean learns by the gamma deviance, as in a generalised linear
        model. Its optimum is the mean in the target's own unit, whatever the distribution, and zeros do no harm.
        """
        targets = targets.clamp(-_FARTHEST, _FARTHEST)
        if self.log_ceiling:
            capped = (excess := targets - outputs[:, 0]).clamp(max=_LOG_RATIO)
            mean_loss = (capped.exp() * (1 + excess - capped) - excess - 1) / 2
            squared = capped.detach().expm1().square()
        else:
            mean_loss = F.huber_loss(outputs[:, 0], targets, reduction="none", delta=_FAR)
            squared = (outputs[:, 0].detach() - targets).square()
        log_ratio = squared.clamp(min=math.exp(_LOG_VARIANCE[0])).log() - outputs[:, 1]
        slope = 1 - log_ratio.detach().clamp(max=math.log(_OUTLIER)).exp()  # of the likelihood, in the log-variance
        return mean_loss + _VARIANCE_SHARE * slope * (outputs[:, 1] - outputs[:, 1].detach())

    def held_out_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return the squared error in standard deviations of the target, cut off where it is wild."""
        errors = (self.link(outputs.cpu())[:, 0] - self._decoded(targets.cpu())) / self.target_std
        return errors.nan_to_num(_FAR).clamp(-_FAR, _FAR).square()

    def link(self, outputs: Tensor) -> Tensor:
        mean, log_variance = outputs.double().unbind(-1)
        std = (log_variance.clamp(*_LOG_VARIANCE) / 2).exp()
        if self.log_ceiling:
            mean = self._decoded(mean.clamp(min=math.log(_LEAST_SHARE))).clamp(max=self.log_ceiling)
            return torch.stack([mean, mean * std], -1)
        return torch.stack([self._decoded(mean), self.target_std * std], -1)

    def fisher_information(self, outputs: Tensor) -> Tensor:
        precision = (-outputs[:, 1].clamp(*_LOG_VARIANCE)).exp().sum()
        return torch.diag(outputs.new_tensor([precision, len(outputs) / 2]))

    def attack_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        away = torch.where(outputs[..., 0].mean(0) >= targets, 1.0, -1.0).expand(len(outputs), -1)
        return torch.stack([away, torch.zeros_like(away)], 2)

    def spread(self, samples: Tensor) -> Tensor:
        return _mixture(samples)[1] / double(self.target_std)

    def conformal_scores(self, samples: Tensor, targets: Tensor, scaling: Scaling) -> Tensor:
        mean, std = scaling.gaussian(*_mixture(samples))
        return logs((self._decoded(targets) - mean).abs() / std)

    def answer(self, samples: Tensor, calibrated: Calibrated, thresholds: Tensor | None) -> dict[str, Tensor]:
        mean, std = _mixture(samples)
        # The entropy is that of one Gaussian with the mixture's spread.
        scores = {"entropy": (std * double(math.sqrt(2 * math.pi * math.e))).log()}
        if len(samples) > 1:
            scores["variance"] = (samples[..., 0] - mean).square().mean(0)
            scores["mutual_information"] = (std.log() - samples[..., 1].log().mean(0)).clamp(min=0)
        mean, std = calibrated.scaling.gaussian(mean, std)
        answer = {"mean": mean, "std": std}
        if thresholds is not None:
            reach = thresholds[:, 0].exp() * std
            answer |= {"lower": mean - reach, "upper": mean + reach}
        return {name: own.clamp(min=0) if self.nonnegative else own for name, own in answer.items()} | scores

    def unit(self, name: str) -> tuple[float, float]:
        units = dict.fromkeys(("mean", "lower", "upper"), (self.target_mean, self.target_std))
        return (units | {"std": (0.0, self.target_std), "variance": (0.0, self.target_std**2)}).get(name, (0.0, 1.0))

    def recalibrate(self, samples: Tensor, targets: Tensor, start: Scaling, weight: float) -> Scaling:
        return recalibrate_gaussians(*_mixture(samples), self._decoded(targets), start, self.target_std, weight)

    def errors(self, prediction: Prediction, truth: Array) -> Array:
        return np.abs(present(prediction.mean) - truth)

    def doubt(self, prediction: Prediction) -> Array:
        return np.log(present(prediction.std) / self.target_std)

    def mean_position(self, mean: Array) -> Array:
        return (mean - self.target_mean) / self.target_std

    def quality(self, squared_errors: float, rows: float) -> float:
        return math.sqrt(squared_errors / rows)

    def metric_sums(self, prediction: Prediction, truth: Array) -> dict[str, Any]:
        error, std = self.errors(prediction, truth), present(prediction.std)
        sums = {"mae": error.sum(), "nll": np.sum(np.log(2 * np.pi * std**2) + (error / std) ** 2) / 2}
        if prediction.lower is not None and prediction.upper is not None:
            covered = (prediction.lower <= truth) & (truth <= prediction.upper)
            width = prediction.upper - prediction.lower
            sums |= {"coverage": covered.sum(), "width": width[width < np.inf].sum(), "infinite": np.isinf(width).sum()}
        return sums

    def metrics(self, sums: Mapping[str, Array], rows: int) -> dict[str, float | None]:
        result = {name: ratio(sums[name], rows) for name in ("mae", "nll")}
        result |= dict.fromkeys(("accuracy", "ece", "brier"))
        if "coverage" in sums:
            width = None if sums["infinite"] else ratio(sums["width"], rows)
            result |= {"coverage": ratio(sums["coverage"], rows), "interval_width": width}
        return result

    def admitting(self, y: Array) -> Self:
        return replace(self, nonnegative=False) if self.truth(y).min() < 0 else self

    def checked_samples(self, samples: Array, source: str) -> Array:
        if samples.shape[2] != 2 or not (np.isfinite(samples).all() and samples[..., 1].min() > 0):
            raise FeduqError(f"{source} must give [S, N, 2]: a mean, and a standard deviation above 0.")
        return samples

    def unlink(self, linked: Tensor, checked: bool) -> Tensor:
        if checked and (linked[..., 1] <= 0).any():
            raise FeduqError("In regression the link must give a mean, and a standard deviation above 0.")
        return torch.stack([linked[..., 0], 2 * linked[..., 1].log()], -1)

    @property
    def settings(self) -> dict[str, Any]:
        return {"target_scale": "log" if self.log_ceiling else "linear"}

    def describe(self, target: str, counts: Sequence[int] | None) -> str:
        scale = "" if counts is None else f": mean {self.target_mean:.4g}, spread {self.target_std:.4g}"
        return f"Regression of {target}{scale}."

    def describe_errors_when_ok(self, run: Figures) -> str:
        return f"with an RMSE of {run['status']['ok']['rmse']:.4g}"

    def _decoded(self, targets: Tensor) -> Tensor:
        """Return encoded targets in their own unit again."""
        mean, std = double(self.target_mean), double(self.target_std)
        return mean * targets.double().exp() if self.log_ceiling else mean + std * targets.double()


def _mixture(samples: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean [N] and the standard deviation [N] of the equal mixture of Gaussians [S, N, 2]."""
    means, stds = samples.unbind(-1)
    mean = means.mean(0)
    return mean, (stds.square() + (means - mean).square()).mean(0).sqrt()

"""A task from scratch, in one file: counts under a Poisson loss. `TASKS["poisson"] = Poisson` adds it."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from scipy.special import xlogy

from feduq.calibration.scaling import Scaling, double, logs
from feduq.tasks.task import Task, ratio


@dataclass(frozen=True)
class Poisson(Task):
    """The one output is the logarithm of the rate over the mean count. A sample is a rate.

    The two biases of a scaling are the logarithms of a factor on the rate, and of one on the standard deviation.
    """

    name: Literal["poisson"] = "poisson"
    mean_count: float = 1.0

    outputs, output_meaning, scaling_fit = 1, "a log-rate", "stretch"
    headline, headline_title, wrong_quantile = "deviance", "deviance", 0.9
    own_metrics, own_plots = ("regression_calibration",), ("against_truth",)

    @classmethod
    def from_targets(cls, targets):
        return cls(mean_count=targets.mean_and_std()[0])

    def truth(self, y):
        return y.astype(float)

    def encode(self, y):
        return torch.from_numpy(self.truth(y)).float()

    def corrupt(self, targets):
        return (2 * self.mean_count - targets).clamp(min=0)

    def loss(self, outputs, targets):
        shares = targets / self.mean_count
        return outputs[:, 0].exp() - shares * (outputs[:, 0] + 1) + shares.xlogy(shares)

    def link(self, outputs):
        return double(self.mean_count) * outputs.double().clamp(-20, 20).exp()

    def fisher_information(self, outputs):
        return self.mean_count * outputs.exp().sum().reshape(1, 1)

    def attack_gradient(self, outputs, targets):
        return (self.link(outputs).mean(0) - targets[:, None]).sign().expand_as(outputs)

    def spread(self, samples):
        return _moments(samples, Scaling())[1] / double(math.sqrt(self.mean_count))

    def conformal_scores(self, samples, targets, scaling):
        mean, std = _moments(samples, scaling)
        return logs((targets - mean).abs() / std)

    def answer(self, samples, calibrated, thresholds):
        mean, std = _moments(samples, calibrated.scaling)
        answer = {"mean": mean, "std": std, "entropy": std.log()}
        if thresholds is not None:
            reach = thresholds[:, 0].exp() * std
            answer |= {"lower": (mean - reach).clamp(min=0), "upper": mean + reach}
        return answer

    def recalibrate(self, samples, targets, start, weight):
        factor, stretch = start.bias or (0.0, 0.0)
        observed, expected = (1 + weight * float(own.sum()) for own in (targets, _moments(samples, start)[0]))
        return Scaling(bias=(factor + math.log(observed / expected), stretch))

    def errors(self, prediction, truth):
        """The size of the deviance residual."""
        return np.sqrt(2 * (xlogy(truth, truth / prediction.mean) - truth + prediction.mean).clip(0))

    def doubt(self, prediction):
        return np.log(prediction.std / math.sqrt(self.mean_count))

    def quality(self, squared_errors, rows):
        return squared_errors / rows

    def metric_sums(self, prediction, truth):
        sums = {"counts": truth.sum(), "logs": xlogy(truth, truth).sum()}
        if prediction.lower is not None:
            sums["coverage"] = ((prediction.lower <= truth) & (truth <= prediction.upper)).sum()
        return sums

    def metrics(self, sums, rows):
        of_the_mean = 2 * (sums["logs"] - xlogy(sums["counts"], sums["counts"] / max(rows, 1)))
        coverage = {"coverage": ratio(sums["coverage"], rows)} if "coverage" in sums else {}
        return {"baseline": {"deviance": ratio(of_the_mean, rows)}, **coverage}


def _moments(samples, scaling):
    """Return the mean [N] and the standard deviation [N] of the equal mixture of the rates [S, N, 1]."""
    factor, stretch = (double(math.exp(own)) for own in scaling.bias or (0.0, 0.0))
    rates = factor * samples[..., 0]
    mean = rates.mean(0)
    return mean, stretch * (mean + (rates - mean).square().mean(0)).sqrt()

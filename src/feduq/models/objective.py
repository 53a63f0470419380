"""What a network's outputs mean, and the loss that trains them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from feduq.schema.schema import Schema

_LOG_VARIANCE = (-14.0, 14.0)  # of the standardised target
_FAR = 3.0  # standard deviations of the target, past which an error pulls no harder
_VARIANCE_SHARE = 0.125
_OUTLIER = 16.0  # a squared error of this many variances


def losses(outputs: Tensor, y: Tensor) -> Tensor:
    """For each row. In regression the outputs are a mean and a log-variance.

    Under the plain Gaussian likelihood, a large variance excuses a poor mean and a small one blows the step up.
    So the mean learns by squared error alone, and the variance by the likelihood of the errors that are left,
    with the pull of an outlier capped.
    """
    if not y.is_floating_point():
        return F.cross_entropy(outputs, y, reduction="none")
    squared = (outputs[:, 0].detach() - y).square()
    log_ratio = squared.clamp(min=math.exp(_LOG_VARIANCE[0])).log() - outputs[:, 1]
    pull = 1 - log_ratio.detach().clamp(max=math.log(_OUTLIER)).exp()  # the likelihood's slope in the log-variance
    mean_loss = F.huber_loss(outputs[:, 0], y, reduction="none", delta=_FAR)
    return mean_loss + _VARIANCE_SHARE * pull * (outputs[:, 1] - outputs[:, 1].detach())


def as_samples(outputs: Tensor, schema: Schema) -> Tensor:
    """Probabilities, or a mean and a standard deviation in the target's own unit. In float64."""
    outputs = outputs.double()
    if not schema.regression:
        return outputs.softmax(-1)
    mean, std = outputs[..., 0], (outputs[..., 1].clamp(*_LOG_VARIANCE) / 2).exp()
    return torch.stack([schema.target_mean + schema.target_std * mean, schema.target_std * std], -1)


def mixture(samples: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of [S, N, 2] Gaussians taken together."""
    means, stds = samples.unbind(-1)
    mean = means.mean(0)
    return mean, (stds.square() + (means - mean).square()).mean(0).sqrt()


def output_curvature(outputs: Tensor, schema: Schema) -> Tensor:
    """[outputs, outputs]: the likelihood's Fisher information in the outputs, summed over the rows."""
    if schema.regression:
        precision = (-outputs[:, 1].clamp(*_LOG_VARIANCE)).exp().sum()
        return torch.diag(outputs.new_tensor([precision, len(outputs) / 2]))
    p = outputs.softmax(1)
    return torch.diag(p.sum(0)) - p.T @ p

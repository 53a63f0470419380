"""`one-round`: the last layer solved from sums, by linear discriminant analysis or in regression by ridge.

Sums do not depend on who holds which rows, so the result is that of the pooled rows however skewed the workers are.
"""

import math

import torch
from torch import Tensor

from feduq.calibration.projection import symmetric
from feduq.errors import Diverged, FeduqError, warn
from feduq.federation.coordinator import Coordinator
from feduq.methods.method_spec import Fitted
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.statistics.second_moments import ClassSums, HeadSums

_WIDEST = 4096  # features; the Gram matrix has their square
_LEAST_SHRINKAGE = 1e-4
_ABSENT = -1e4  # the logit of a class without training rows


def solve_head(coordinator: Coordinator) -> Fitted:
    """Sum the features of the first weights over the workers, and write the solution into their last layer."""
    network, members = coordinator.network, State.stack([coordinator.starts([0])[0]])
    if not features_are_fixed(coordinator) and coordinator.start is None:
        warn("one-round trains only the last layer, so the others stay random. Use the model linear, or freeze them.")
    sums, cost = coordinator.total(HeadSums(Posterior(members)))
    if not sums.counts.any():
        raise FeduqError(
            "one-round needs min_rows training rows of a class in one place, or its sums would give them away. Add "
            "rows, or lower min_rows (5 by default) and do not share the model."
        )
    if not sums.gram.isfinite().all():
        raise Diverged("The features that one-round sums are not finite.")
    weights = torch.tensor(coordinator.plan.class_weights or 1.0)
    solution = discriminant(sums, weights) if network.schema.task.closed_form == "discriminant" else ridge(sums)
    for entry, part in zip(network.head_entries, solution, strict=True):
        entry.view(members).copy_(part)
    return Fitted(coordinator, members, cost, [])


def discriminant(sums: ClassSums, class_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight [K, D] and the bias [K] that Gaussian classes with one shared covariance give."""
    rows = int(sums.counts.sum())
    means = sums.sums / sums.counts.clamp(min=1)[:, None]
    covariance = _shrunk((symmetric(sums.gram, means.shape[1:]) - means.T @ sums.sums) / rows, rows)
    # About the overall mean, the logits lose no digits to an offset that they all share.
    centre = sums.sums.sum(0) / rows
    weight = torch.linalg.solve(covariance, (means - centre).T).T * (sums.counts > 0)[:, None]
    prior = (sums.counts.double() * class_weights / rows).log().clamp(min=_ABSENT)
    return weight, prior - (weight * (means + centre)).sum(1) / 2


def ridge(sums: ClassSums) -> tuple[Tensor, Tensor]:
    """Return the weight [2, D] and the bias [2] of the mean, and of a constant log-variance."""
    rows = int(sums.counts.sum())
    mean = sums.sums[0] / rows
    moments = symmetric(sums.gram, mean.shape) / rows - torch.outer(mean, mean)
    covariance, cross = moments[:-1, :-1], moments[:-1, -1]
    penalty = max(_LEAST_SHRINKAGE, len(cross) / rows) * covariance.diagonal().mean().clamp(min=1e-12)
    slopes = torch.linalg.solve(covariance + penalty * torch.eye(len(cross)), cross)
    residual = float(moments[-1, -1] - 2 * slopes @ cross + slopes @ covariance @ slopes)
    bias = float(mean[-1] - slopes @ mean[:-1]), math.log(max(residual, 1e-6))
    return torch.stack([slopes, torch.zeros_like(slopes)]), torch.tensor(bias, dtype=torch.float64)


def _shrunk(covariance: Tensor, rows: int) -> Tensor:
    """Shrink a covariance toward its mean variance, the more so the fewer rows there are for each feature."""
    share = max(_LEAST_SHRINKAGE, (len(covariance) / (len(covariance) + rows)) ** 2)
    return (1 - share) * covariance + share * covariance.diagonal().mean().clamp(min=1e-12) * torch.eye(len(covariance))


def features_are_fixed(coordinator: Coordinator) -> bool:
    """Whether the last layer is all that the network could learn."""
    return coordinator.network.layout.learnt == coordinator.network.head_entries


def one_round_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the last layer cannot be solved in this job, or None."""
    network = coordinator.network
    if coordinator.setup.private:
        return "its sums over the rows have no noise, which epsilon does not allow"
    if network.schema.task.closed_form is None:
        return f"it has no solution for the task {network.schema.task.name}"
    if coordinator.settings.lora:
        return "it trains no adapters; leave lora out"
    if network.own_link or coordinator.settings.target_scale == "log":
        return "it solves for the built-in link, on the linear scale"
    if len(network.head_entries) != 2 or any(entry not in network.layout.learnt for entry in network.head_entries):
        return "the model's output must come straight from a trainable nn.Linear with a bias"
    if network.head_entries[0].shape[1] > _WIDEST:
        return f"the model's last layer has more than {_WIDEST:,} inputs"
    return None

"""Evidential deep learning (Sensoy et al. 2018) as a method of your own, beside the built-in ones.

The network's outputs are evidence for each class, and so the parameters of a Dirichlet distribution. That takes a loss
and a link. Its own measure of uncertainty, the lack of evidence, is a score on the logits.
"""

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

import feduq


def dirichlet_mean(outputs):
    alpha = F.softplus(outputs) + 1
    return alpha / alpha.sum(1, keepdim=True)


def evidential_loss(outputs, y):
    """The expected cross-entropy under the Dirichlet, and a penalty on evidence for the wrong classes."""
    alpha, true = F.softplus(outputs) + 1, F.one_hot(y, outputs.shape[1])
    cross_entropy = (true * (alpha.sum(1, keepdim=True).digamma() - alpha.digamma())).sum(1)
    misleading = torch.distributions.Dirichlet(true + (1 - true) * alpha)
    uniform = torch.distributions.Dirichlet(torch.ones_like(alpha))
    return cross_entropy + 0.05 * torch.distributions.kl_divergence(misleading, uniform)


def vacuity(*, logits):
    """The number of classes over the Dirichlet's strength: 1 where there is no evidence at all."""
    return logits.shape[2] / (np.logaddexp(0, logits) + 1).sum(2).mean(0)


evidential = feduq.Method("evidential", loss=evidential_loss, link=dirichlet_mean)

comparison = feduq.compare(
    "mlp",
    load_digits(return_X_y=True),
    ood_classes=[8, 9],
    methods=["global", "mc-dropout", evidential],
    scores={"vacuity": vacuity},
    workers=5,
    rounds=30,
)
table = comparison.to_frame().set_index("method")
print(
    table[["accuracy", "coverage", "ood.classes-8-9.entropy.auroc", "ood.classes-8-9.vacuity.auroc"]]
    .round(3)
    .to_string()
)

"""A Kronecker-factored Laplace approximation (Ritter et al.) on the last layer of `global`.

Workers sum A = Σ φφᵀ over the layer's inputs and B = Σ ∂²loss/∂outputs² over their N rows. The weights'
precision is A ⊗ B / N + τ I, with the prior precision τ at the maximum of the evidence (MacKay).
"""

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.methods.method_spec import Fitted
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.statistics.second_moments import Curvature

_WIDEST = 4096  # inputs or outputs of the layer; its factors are their square


def laplace_posterior(fitted: Fitted) -> Posterior:
    """Sum the curvature over the workers, and draw last layers around that of the first member."""
    member, network = fitted.members[:1], fitted.coordinator.network
    factors = fitted.total(Curvature(Posterior(member)))
    draws = State.stack([member[0]] * fitted.coordinator.settings.samples)
    views = [entry.view(draws) for entry in network.head_entries]  # the weight, and the bias if there is one
    (a, inputs), (b, outputs) = torch.linalg.eigh(factors.inputs), torch.linalg.eigh(factors.outputs)
    curvature = torch.outer(b, a).clamp(min=0) / max(1, factors.rows)  # [outputs, inputs], along the eigenvectors
    prior = _prior_precision(curvature, sum(float(view[0].square().sum()) for view in views))
    # Draws come in opposite pairs, so that a few of them do not shift the mean.
    noise = fitted.normal("laplace", curvature.numel()).cpu().double().unflatten(1, curvature.shape)
    noise[1::2] = -noise[:-1:2]
    noise = outputs.T @ noise @ inputs  # so that the draws do not depend on the eigenvectors' arbitrary signs
    offsets = (outputs @ (noise * (curvature + prior).rsqrt()) @ inputs.T).to(network.device, torch.float32)
    for view, offset in zip(views, offsets.split(views[0].shape[2], 2), strict=True):
        view += offset.view_as(view)
    return Posterior(member, draws)


def laplace_obstacle(coordinator: Coordinator) -> str | None:
    """Return why the Laplace approximation cannot be made in this job, or None."""
    network = coordinator.network
    if coordinator.setup.private:
        return "its curvature is summed over the rows without noise, which epsilon does not allow"
    if network.own_link:
        return "its curvature is that of the built-in link"
    if not network.head_entries:
        return "the model's output must come straight from an nn.Linear; if it does, name that layer with head"
    if any(entry not in network.layout.learnt for entry in network.head_entries):
        return "the model's last layer is frozen"
    if max(network.head_entries[0].shape) > _WIDEST:
        return f"the model's last layer has more than {_WIDEST:,} inputs or outputs"
    return None


def _prior_precision(curvature: Tensor, squared_norm: float) -> float:
    """Return the prior precision: the fixed point of τ = (number of well-determined weights) / ‖w‖²."""
    precision = 1.0
    for _ in range(100):
        precision = max(1e-6, float((curvature / (curvature + precision)).sum()) / max(squared_norm, 1e-12))
    return precision

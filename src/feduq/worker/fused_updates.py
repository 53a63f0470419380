"""One step of SGD or AdamW in torch's fused kernels, which make one pass over memory. Both engines take it.

The tensors of one weight must lie alike in memory. `share` is the weights' share of the plan's rate.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from feduq.federation.protocol import LocalTraining

Tensors = Sequence[Tensor]


def sgd_step(
    plan: LocalTraining, weights: Tensors, gradients: Tensors, momenta: Tensors, share: float = 1.0, first: bool = False
) -> None:
    """Update the weights and their momenta in place. The `first` step writes the momenta without reading them."""
    torch._fused_sgd_(
        list(weights),
        list(gradients),
        list(momenta),
        weight_decay=plan.weight_decay,
        momentum=plan.momentum,
        lr=share * plan.lr * plan.lr_factor,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=first,
    )


def adamw_step(
    plan: LocalTraining,
    weights: Tensors,
    gradients: Tensors,
    means: Tensors,
    squares: Tensors,
    steps: Tensors,
    share: float = 1.0,
) -> None:
    """Update the weights and their moments in place. `steps` counts each weight's steps, this one included."""
    torch._fused_adamw_(
        list(weights),
        list(gradients),
        list(means),
        list(squares),
        [],
        list(steps),
        lr=share * plan.lr * plan.lr_factor,
        beta1=plan.momentum,
        beta2=0.999,
        weight_decay=plan.weight_decay,
        eps=1e-8,
        amsgrad=False,
        maximize=False,
    )

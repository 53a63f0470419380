"""Keeping the statistics of a BatchNorm layer that its owner has frozen."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def pin_frozen_batch_norms(module: nn.Module) -> list[str]:
    """Make `train()` pass over each BatchNorm that is in evaluation mode and has no weight to learn.

    Evaluation mode alone says little, since pretrained models come in it. A layer without weights of its own counts as
    frozen if its parent is. Gives the names of those layers' buffers.
    """
    pinned = []
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and not layer.training:
            owner = layer if layer.affine else module.get_submodule(name.rpartition(".")[0])
            if not any(weight.requires_grad for weight in owner.parameters()):
                vars(layer)["train"] = lambda mode=True: None
                pinned += [buffer for buffer, _ in layer.named_buffers(name)]
    return pinned

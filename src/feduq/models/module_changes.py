"""Taking a user's module as it comes: without its wrappers, and with its frozen BatchNorm layers kept frozen."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

# The attributes under which torch.compile, DataParallel and activation checkpointing hold what they wrap.
_WRAPPED = re.compile(r"(^|(?<=\.))(_orig_mod|module|_checkpoint_wrapped_module)\.")


class _Direct(nn.Module):
    """Stands in for a wrapper, and only calls what it wrapped. The weights and layers keep their names."""

    def __init__(self, wrapper: nn.Module) -> None:
        super().__init__()
        ((self._attribute, inner),), self._name = wrapper.named_children(), type(wrapper).__name__
        self.add_module(self._attribute, inner)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, self._attribute)(*args, **kwargs)

    def _get_name(self) -> str:
        return self._name  # a checkpoint knows the layers by their names


def without_wrappers(module: nn.Module) -> nn.Module:
    """Return the module with the wrappers that only change how it runs taken out of effect. It is changed in place.

    Compiled code skips the hooks that find the features, and the engines place and batch the work themselves.
    """
    if isinstance(module, nn.DataParallel) or "_orig_mod" in dict(module.named_children()):
        module = _Direct(module)
    for name, child in list(module.named_children()):
        if (plain := without_wrappers(child)) is not child:
            module.add_module(name, plain)
    return module


def matching_names(given: Collection[str], own: Collection[str]) -> dict[str, str]:
    """Return, for each given name of a tensor, the module's `own` name for it. A name without a match stays."""
    by_bare_name = {_WRAPPED.sub("", name): name for name in own}
    return {name: name if name in own else by_bare_name.get(_WRAPPED.sub("", name), name) for name in given}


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

"""Low-rank adapters (Hu et al. 2021) on a pretrained backbone, through peft.

The layer here owns only the adapters. The backbone's weights are no part of the network, so they are never copied,
sent or saved.
"""

import copy
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from feduq.encoders.encoder import Encoder
from feduq.errors import Refusal, cause, need_extra
from feduq.pretrained.hugging_face import PretrainedModel

# At one rate for both, either the head stays far from trained, or the adapters undo what the backbone knows.
_RATE_SHARE = 0.2


class AdaptedBackbone(nn.Module):
    """Maps the encoder's tokens or pixels to features, by its backbone with this layer's adapters in it."""

    def __init__(self, encoder: Encoder) -> None:
        super().__init__()
        self._encoder = encoder
        slots = {name: weight for name, weight in self._adapted().named_parameters() if weight.requires_grad}
        self._names = list(slots)
        # As in peft, each pair of matrices starts as one random and one zero, so that the backbone is as it was.
        self.adapters = nn.ParameterList(torch.zeros(weight.shape) for weight in slots.values())
        for name, weight in zip(self._names, self.adapters, strict=True):
            if "lora_A" in name:
                nn.init.kaiming_uniform_(weight, math.sqrt(5))

    def forward(self, x: Tensor) -> Tensor:
        module = self._adapted()
        home = next(module.parameters()).device
        weights = {name: weight.to(home) for name, weight in zip(self._names, self.adapters, strict=True)}

        def run(**inputs: Tensor) -> Any:
            return functional_call(module, weights, (), inputs)

        return self._encoder.backbone_features(x.to(home), run).to(x.device)

    def _adapted(self) -> nn.Module:
        backbone = self._encoder.pretrained
        assert backbone is not None
        return _with_adapters(backbone.model, backbone.lora)


def rate_shares(module: nn.Module, weights: Sequence[Tensor]) -> list[float]:
    """Return each weight's share of the learning rate. A module's adapters learn more slowly than the rest."""
    adapters = {id(own) for layer in module.modules() if isinstance(layer, AdaptedBackbone) for own in layer.adapters}
    return [_RATE_SHARE if id(weight) in adapters else 1.0 for weight in weights]


@lru_cache(2)
def _with_adapters(model: PretrainedModel, rank: int) -> nn.Module:
    """Return a copy of the backbone's layers that shares its weights, with adapters on every linear layer."""
    need_extra("pretrained", "peft", "lora needs")
    from peft import LoraConfig, inject_adapter_in_model

    module = copy.deepcopy(model.module, {id(weight): weight for weight in model.module.parameters()})
    try:
        with torch.random.fork_rng():
            config = LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
            return inject_adapter_in_model(config, module).eval()
    except ValueError as error:
        raise Refusal(f"lora adapts linear layers, and peft found none in the backbone ({cause(error)}).") from error

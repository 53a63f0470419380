"""Hooks by which any module takes the network's input and gives a tensor of logits.

A hook leaves the names of the module's weights as they are.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from feduq.encoders.encoder import Encoder
from feduq.encoders.fields import FieldsEncoder
from feduq.errors import FeduqError


def adapt_input(module: nn.Module, encoder: Encoder) -> None:
    """Let the module get its bins, or its dict or tuple, from the network's input."""
    if not (encoder.expands or isinstance(encoder, FieldsEncoder)):
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise FeduqError("A TorchScript module cannot take bins, a dict or a tuple. Return it unscripted.")
    if not isinstance(encoder, FieldsEncoder):
        module.register_forward_pre_hook(lambda _, inputs: encoder.expand(*inputs), prepend=True)
        return
    parameters = list(inspect.signature(module.forward).parameters.values())
    # A forward with one parameter gets the dict or the tuple whole, unless that parameter is the dict's only key.
    whole = len(parameters) == 1 and parameters[0].kind is parameters[0].POSITIONAL_OR_KEYWORD
    whole = whole and [own.name for own in encoder.fields] != [parameters[0].name]

    def unpack(layer: nn.Module, inputs: tuple[Tensor], keywords: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        parts = encoder.unpack(*inputs)
        return ((parts,), {}) if whole else (parts, {}) if isinstance(parts, tuple) else ((), parts)

    module.register_forward_pre_hook(unpack, prepend=True, with_kwargs=True)


def adapt_output(module: nn.Module, output: Any, rows: int, classes: int) -> bool:
    """Let the module give logits [N, classes] where it gave `output`: an object with them, or one for two classes.

    Return whether that took a hook.
    """
    logits = _logits(output)
    single = classes == 2 and isinstance(logits, Tensor) and logits.shape in ((rows,), (rows, 1))
    if isinstance(module, torch.jit.ScriptModule) or not (single or logits is not output):
        return False

    def as_logits(layer: nn.Module, inputs: Any, output: Any) -> Tensor:
        own = _logits(output)
        return nn.functional.pad(own.reshape(-1, 1), (1, 0)) if single else own

    module.register_forward_hook(as_logits)
    return True


def _logits(output: Any) -> Any:
    return output.get("logits", output) if isinstance(output, dict) else getattr(output, "logits", output)

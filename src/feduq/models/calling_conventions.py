"""Adapting a module's input and outputs to what feduq gives and reads, also through a link of the user's.

It is done by hooks, which leave the names of the module's weights as they are.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from feduq.encoders.encoder import Encoder
from feduq.errors import FeduqError, calling_user_code
from feduq.tasks.task import Task


def adapt_input(module: nn.Module, encoder: Encoder) -> None:
    """Let the module get its bins, or its dict or tuple, from the network's input."""
    if not (encoder.expands or encoder.field_names):
        return
    if isinstance(module, torch.jit.ScriptModule):
        raise FeduqError("A TorchScript module cannot take bins, a dict or a tuple. Return it unscripted.")
    if not encoder.field_names:
        module.register_forward_pre_hook(lambda _, inputs: encoder.expand(*inputs), prepend=True)
        return
    parameters = list(inspect.signature(module.forward).parameters.values())
    # A forward with one parameter gets the dict or the tuple whole, unless that parameter is the dict's only key.
    whole = len(parameters) == 1 and parameters[0].kind is parameters[0].POSITIONAL_OR_KEYWORD
    whole = whole and encoder.field_names != [parameters[0].name]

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


Link = Callable[[Tensor], Tensor]  # from outputs [N, K] to probabilities, or in regression a mean and a spread


def standard_outputs(link: Link, outputs: Tensor, task: Task) -> Tensor:
    """The outputs [..., K] that give under the task's link what `outputs` give under the user's, in float64.

    They are log-probabilities, or a mean and a log-variance. So all that follows, from temperature scaling to an
    attack's gradient, needs to know of no other link.
    """
    # An exported graph cannot branch on its values, and onnxruntime has many functions only in float32.
    checked = not torch.compiler.is_exporting()
    rows = (outputs.double() if checked else outputs).flatten(0, -2)
    with calling_user_code(f"The link failed on a tensor {list(rows.shape)}"):
        linked = link(rows.clone())
    if not isinstance(linked, Tensor) or linked.shape != rows.shape:
        given = list(linked.shape) if isinstance(linked, Tensor) else type(linked).__name__
        raise FeduqError(f"The link must give a tensor of the outputs' shape, {list(rows.shape)}, not {given}.")
    return task.unlink(linked.double().reshape(outputs.shape), checked)

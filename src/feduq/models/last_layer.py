"""Finding a model's last layer and reading its input: the features that the distance score and Laplace work on."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feduq.errors import FeduqError, nearest


@dataclass(frozen=True)
class Head:
    """The layer whose input is taken as the model's features."""

    layer: nn.Module
    is_last: bool  # a linear layer whose output is the model's, or its log-softmax


def find_head(module: nn.Module, name: str | None, x: Tensor) -> Head | None:
    """Find the head by running the module on x: the named layer, or else the last linear one to be called.

    The layer must get a batch of features with one entry for each row. If it does not, a named layer is an error, and
    otherwise the result is None.
    """
    layers = {key: m for key, m in module.named_modules() if not isinstance(m, torch.jit.ScriptModule)}
    if name is not None and name not in layers:
        raise FeduqError(f'head names "{name}", which is no layer of the model. {nearest(name, filter(None, layers))}')
    watched = [layers[name]] if name is not None else [m for m in layers.values() if isinstance(m, nn.Linear)]
    calls: list[tuple[nn.Module, Any, Any]] = []

    def note(layer: nn.Module, inputs: Any, output: Any) -> None:
        calls.append((layer, inputs[0] if inputs else None, output.clone() if isinstance(output, Tensor) else None))

    hooks = [layer.register_forward_hook(note) for layer in watched]
    logits = module.eval()(x.clone())
    for hook in hooks:
        hook.remove()
    calls = calls or [(module, None, None)]
    layer, features, output = calls[-1]
    if not (
        isinstance(features, Tensor) and features.is_floating_point() and features.ndim > 1 and len(features) == len(x)
    ):
        if name is not None:
            raise FeduqError(f'head names "{name}", but the model does not call that layer on a batch of features.')
        return None
    linear = isinstance(layer, nn.Linear) and features.ndim == 2 and output.shape == logits.shape
    return Head(
        layer, linear and any(torch.allclose(logits, same, atol=1e-6) for same in (output, output.log_softmax(1)))
    )


@contextmanager
def tapped(head: Head | None) -> Iterator[list[Tensor]]:
    """Yield a list to which each call of the head, if there is one, appends its input as [N, features]."""
    taps: list[Tensor] = []

    def tap(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        x = inputs[0]
        if x.ndim > 2:  # positions are averaged: a linear layer has its features last, and a convolution first
            x = x.flatten(1, -2).mean(1) if isinstance(layer, nn.Linear) else x.flatten(2).mean(2)
        taps.append(x.clone())

    with head.layer.register_forward_pre_hook(tap) if head else nullcontext():
        yield taps

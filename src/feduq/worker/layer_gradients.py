"""Finding each row's gradient from the inputs and the output gradients of linear, convolution and GroupNorm layers.

A linear layer's gradient for one row is an outer product, whose norm is the product of two norms (Goodfellow 2015). So
it is never stored. No layer's summed gradient is computed before the clipping either, which autograd would do.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from feduq.models.network import Network
from feduq.worker.row_gradients import RowGradients, dense, without_in_place

_MANY_CHANNELS = 8


class LayerGradients:
    """A copy of the network's module that records its layers' calls, and finds each row's gradient from them."""

    def __init__(self, network: Network, channels_last: bool = False) -> None:
        """`channels_last` makes convolutions and pooling faster, but fails where the module views their output."""
        self.module = without_in_place(network.copy().train())
        for layer in self.module.modules():
            if channels_last and isinstance(layer, nn.Conv2d):
                layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
        self.weights = network.layout.learnt_weights(self.module)
        self._calls: list[tuple[nn.Module, Tensor, Tensor]] = []
        for layer in learning_layers(self.module):
            layer.register_forward_hook(self._record, prepend=True)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        """Return whether every trainable weight is that of one plain layer of a kind that is known here."""
        layers = list(learning_layers(module))
        weights = [weight for layer in layers for weight in layer.parameters(recurse=False)]
        return len(set(map(id, weights))) == len(weights) and all(map(_is_known, layers))

    def __call__(self, losses: Tensor) -> list[RowGradients]:
        """Backpropagate the losses [rows], and return the rows' gradients for each of `weights`."""
        calls, self._calls = self._calls, []
        if any(len(x) != len(losses) for _, x, _ in calls):
            raise ValueError("a layer ran on something other than the rows, whose gradient is no single row's")
        gradients = torch.autograd.grad(losses.sum(), [output for *_, output in calls], materialize_grads=True)
        found: dict[int, RowGradients] = {}
        for (layer, x, _), gradient in zip(calls, gradients, strict=True):
            for weight, own in _of_layer(layer, x, gradient):
                before = found.get(id(weight))  # of a layer that runs several times
                found[id(weight)] = own if before is None else RowGradients(dense(before) + dense(own))
        return [found.get(id(w)) or RowGradients(w.new_zeros(len(losses), w.numel())) for w in self.weights]

    def _record(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if output.requires_grad:
            self._calls.append((layer, inputs[0].detach(), output))


def learning_layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the layers that have trainable weights of their own."""
    return (own for own in module.modules() if any(weight.requires_grad for weight in own.parameters(recurse=False)))


def _is_known(layer: nn.Module) -> bool:
    if not {name for name, _ in layer.named_parameters(recurse=False)} <= {"weight", "bias"}:
        return False
    if type(layer) is nn.Conv2d:
        plain = (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        return plain and not isinstance(layer.padding, str)
    return type(layer) in (nn.Linear, nn.GroupNorm)


def _of_layer(layer: Any, x: Tensor, gradient: Tensor) -> Iterator[tuple[Tensor, RowGradients]]:
    """Yield a layer's weight and bias, each with its rows' gradients in one call of the layer."""
    rows = len(x)
    if isinstance(layer, nn.Linear):
        if x.numel() == rows * layer.in_features:
            bias, weight = gradient.flatten(1), RowGradients(gradient.flatten(1), x.flatten(1))
        else:
            gradient = gradient.flatten(1, -2)
            bias, weight = gradient.sum(1), RowGradients((gradient.mT @ x.flatten(1, -2)).flatten(1))
    elif isinstance(layer, nn.GroupNorm):
        normalised = F.group_norm(x, layer.num_groups, eps=layer.eps)
        bias, products = (own.reshape(rows, layer.num_channels, -1).sum(2) for own in (gradient, gradient * normalised))
        weight = RowGradients(products)
    else:
        (high, wide), (down, across), (top, left) = layer.kernel_size, layer.stride, layer.padding
        patches = F.pad(x, (left, left, top, top)).unfold(2, high, down).unfold(3, wide, across)
        if x.shape[1] < _MANY_CHANNELS:  # the copy is fast only in the order that has long runs in memory
            patches = patches.permute(0, 1, 4, 5, 2, 3).reshape(rows, layer.weight[0].numel(), -1)
            products = gradient.flatten(2) @ patches.mT
        else:
            patches = patches.permute(0, 2, 3, 4, 5, 1).reshape(rows, -1, layer.weight[0].numel())
            products = (gradient.flatten(2) @ patches).unflatten(2, (high * wide, -1)).mT
        weight = RowGradients(products.flatten(1))
        bias = gradient if layer.bias is None else gradient.sum((2, 3))
    yield layer.weight, weight
    if layer.bias is not None:
        yield layer.bias, RowGradients(bias)

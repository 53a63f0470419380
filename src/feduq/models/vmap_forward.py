"""Running any module for W sets of weights at once.

The module's own `forward` runs under torch's vmap, so residual connections, functional calls and hooks all work. The
calls that matter for speed are caught on their way and handed to `batched_layers`. vmap is entered through functorch's
internals, to reach the tensors behind its wrappers; `vmap_check` tests the result before it is relied on.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._C import _functorch as functorch
from torch.overrides import TorchFunctionMode

from feduq.models import batched_layers
from feduq.models.weight_layout import Layout


@dataclass(frozen=True)
class Step:
    """The padding and the random sources that a training step adds to a forward pass."""

    real: Tensor | None = None  # [W, rows]: 1 for a row and 0 for padding; None where there is no padding
    masks: Callable[[int, int, float], Tensor] | None = None  # as `DropoutStreams`; without it, torch draws them


class Stacked:
    """Runs one module as W networks side by side, by swapping their stacked tensors in for its own during a call."""

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module = module
        names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
        # A tied tensor sits in several places.
        self._places: list[tuple[dict[str, Any], str, str]] = [
            (holder, key, names[id(tensor)])
            for layer in module.modules()
            for holder in (layer._parameters, layer._buffers)
            for key, tensor in holder.items()
            if tensor is not None and names[id(tensor)] in layout.entries
        ]

    def __call__(
        self, tensors: dict[str, Tensor], x: Tensor, step: Step | None = None, taps: list[Tensor] | None = None
    ) -> Tensor:
        """Return the outputs [W, rows, outputs] for x [W, rows, ...] and the state's tensors, each [W, ...].

        Buffers in `tensors` are updated in place, as the module's own would be. What hooks put into `taps` meanwhile is
        [W, ...] afterwards.
        """
        own = [holder[key] for holder, key, _ in self._places]
        level = functorch._vmap_increment_nesting(len(x), "different")
        try:
            mapped = {name: functorch._add_batch_dim(tensor, 0, level) for name, tensor in tensors.items()}
            for holder, key, name in self._places:
                holder[key] = mapped[name]
            with _BatchLayers(level, len(x), step or Step()) as mode:
                outputs = self._module(functorch._add_batch_dim(x, 0, level))
            for holder, key, name in self._places:
                if holder[key] is not mapped[name]:  # assigned anew, as in `self.count = self.count + 1`
                    tensors[name].copy_(mode.bare(holder[key]).detach())
            if taps:
                taps[:] = map(mode.bare, taps)
            return mode.bare(outputs)
        finally:
            functorch._vmap_decrement_nesting()
            for (holder, key, _), tensor in zip(self._places, own, strict=True):
                holder[key] = tensor


@contextmanager
def quietly(*messages: str) -> Iterator[None]:
    """Silence vmap's warning that it falls back to a loop, and any warning that begins with one of `messages`.

    A loop over the networks is no worse than the loop engine.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "|".join(["There is a performance drop", *messages]))
        yield


class _BatchLayers(TorchFunctionMode):
    """A context that catches the torch calls in `_RULES` under vmap, and runs faster or more exact versions."""

    def __init__(self, level: int, networks: int, step: Step) -> None:
        super().__init__()
        self._level, self._networks, self._step = level, networks, step
        self._deferred: dict[int, list[Tensor]] = {}  # by id: a ReLU's input, and then its output once needed
        self._gradients = torch.is_grad_enabled()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._deferred:
            if func is F.max_pool2d and len(self._deferred.get(id(args[0]), ())) == 1:
                return self.pool(func, *args, **kwargs).relu()  # type: ignore[union-attr]
            args, kwargs = self._settled(args), {name: self._settled(value) for name, value in kwargs.items()}
        rule = _RULES.get(func)
        result = None if rule is None or not args else rule(self, func, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result

    def _settled(self, value: Any) -> Any:
        """Return the value with each deferred ReLU in it computed."""
        if type(value) in (tuple, list):
            return type(value)(map(self._settled, value))
        if (entry := self._deferred.get(id(value))) is None:
            return value
        if len(entry) == 1:
            with torch.set_grad_enabled(self._gradients):
                entry.append(value.relu())
        return entry[1]

    def bare(self, tensor: Any) -> Any:
        """Return the tensor behind vmap's wrapper, with the networks first. None stays None."""
        if tensor is None:
            return None
        plain, dim = functorch._unwrap_batched(tensor, self._level)
        if dim is None:  # all networks share it
            return plain.expand(self._networks, *plain.shape)
        return plain.movedim(dim, 0) if dim else plain

    def wrap(self, tensor: Tensor, dim: int) -> Tensor:
        """Wrap a tensor for vmap again, given the dimension that holds the networks."""
        return functorch._add_batch_dim(tensor, dim, self._level)

    # A rule gives None to leave the call to vmap.

    def linear(self, _: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if weight.ndim != 2 or (bias is not None and bias.ndim != 1):
            return None
        return self.wrap(batched_layers.linear(self.bare(x), self.bare(weight), self.bare(bias)), 0)

    def relu(self, function: Any, x: Tensor, inplace: bool = False) -> Tensor | None:
        """Defer a ReLU on images until it is used: after max-pooling it gives the same for a quarter of the work."""
        if x.ndim != 4 or torch.is_grad_enabled() != self._gradients:
            return None
        plain, dim = functorch._unwrap_batched(x, self._level)
        if dim is None:
            return None
        stand_in = x if inplace or function in (Tensor.relu_, torch.relu_) else self.wrap(plain, dim)
        self._deferred[id(stand_in)] = [stand_in]
        return stand_in

    def conv2d(self, _: Any, x: Tensor, weight: Tensor, bias: Any = None, *args: Any, **kwargs: Any) -> Tensor | None:
        if x.ndim != 4:
            return None
        return self.wrap(batched_layers.conv2d(self.bare(x), self.bare(weight), self.bare(bias), *args, **kwargs), 1)

    def pool(self, function: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if x.ndim != 4 or kwargs.get("return_indices"):
            return None
        return self.wrap(batched_layers.channelwise(function, self.bare(x), *args, **kwargs), 1)

    def batch_norm(self, _: Any, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any) -> Tensor:
        tensors = self.bare(x), self.bare(mean), self.bare(variance), self.bare(weight), self.bare(bias)
        real = self._step.real
        if real is None or not options["training"]:
            return self.wrap(batched_layers.batch_norm(*tensors, **options), 1)
        # Rows that the module has folded with other dimensions keep their order.
        real = real.repeat_interleave(len(x) // real.shape[1], 1)
        return self.wrap(batched_layers.padded_batch_norm(*tensors, real, options["momentum"], options["eps"]), 1)

    def group_norm(self, _: Any, x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
        return self.wrap(batched_layers.group_norm(self.bare(x), groups, self.bare(weight), self.bare(bias), eps), 1)

    def embedding(self, _: Any, x: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
        """Run the batched embedding, since vmap's own rule keeps the padding entry fixed for the first network only."""
        if options["max_norm"] is not None or options["scale_grad_by_freq"]:
            raise NotImplementedError("an embedding with max_norm or scale_grad_by_freq")
        return self.wrap(batched_layers.embedding(self.bare(x), self.bare(weight), padding_idx), 0)

    def dropout(self, _: Any, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor | None:
        if not training or not 0 < p < 1 or self._step.masks is None:
            return None
        keep = self._step.masks(self._networks, x.numel(), p)
        mask = self.wrap(keep.to(x.device, x.dtype).mul_(1 / (1 - p)).view(-1, *x.shape), 0)
        return x.mul_(mask) if inplace else x * mask

    def view(self, _: Any, x: Tensor, *shape: Any, **options: Any) -> Tensor | None:
        """Reshape in place of a view, since what was contiguous in the user's module is channels-last here."""
        return None if options or not shape or isinstance(shape[0], torch.dtype) else x.reshape(*shape)


_RULES: dict[Any, Callable[..., Tensor | None]] = {
    F.linear: _BatchLayers.linear,
    F.conv2d: _BatchLayers.conv2d,
    F.batch_norm: _BatchLayers.batch_norm,
    F.group_norm: _BatchLayers.group_norm,
    F.embedding: _BatchLayers.embedding,
    F.dropout: _BatchLayers.dropout,
    Tensor.view: _BatchLayers.view,
    **dict.fromkeys((F.relu, torch.relu, Tensor.relu, torch.relu_, Tensor.relu_), _BatchLayers.relu),
    **dict.fromkeys((F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.adaptive_max_pool2d), _BatchLayers.pool),
}

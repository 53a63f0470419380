"""Finding the layers between a model's first and its last, and summing up what each gets for a row."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feduq.calibration.projection import folded

_KINDS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_MOST_LAYERS, _WIDEST = 8, 256
_FLOOR = 1e-3  # of a layer's mean square, so that a channel that is off has a logarithm


@dataclass(frozen=True)
class InnerLayer:
    """A convolution or a linear layer, with the number of values in its summary."""

    layer: nn.Module
    values: int

    @property
    def width(self) -> int:
        """The number of values once they are folded."""
        return min(self.values, _WIDEST)

    @property
    def is_flat(self) -> bool:
        """Whether its input has no positions, and so is its own summary."""
        return isinstance(self.layer, nn.Linear) and self.values == self.layer.in_features


def find_inner_layers(module: nn.Module, head: nn.Module | None, examples: Sequence[Tensor]) -> list[InnerLayer]:
    """Return up to eight layers, in the order of their calls, that get one entry for each row of each example.

    A first convolution is left out if there are others, since it sees only the input's brightness and contrast.
    """
    layers = [own for own in module.modules() if isinstance(own, _KINDS) and own is not head]
    runs = []
    for x in examples:
        summaries: dict[nn.Module, Tensor | None] = {}
        with ExitStack() as hooks:
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(partial(_note, summaries, layer)))
            module.eval()(x.clone())
        runs.append({layer: own.shape[1] for layer, own in summaries.items() if own is not None and len(own) == len(x)})
    found = [InnerLayer(layer, values) for layer, values in runs[0].items() if runs[-1].get(layer) == values]
    found = found[1:] if len(found) > 1 and not isinstance(found[0].layer, nn.Linear) else found
    return [found[at] for at in np.linspace(0, len(found) - 1, min(len(found), _MOST_LAYERS)).round().astype(int)]


@contextmanager
def watching(layers: Sequence[InnerLayer], taps: list[Any]) -> Iterator[None]:
    """Keep each layer's latest summary at the front of the empty list `taps`."""
    taps += [None] * len(layers)
    with ExitStack() as hooks:
        for place, own in enumerate(layers):
            hooks.enter_context(own.layer.register_forward_pre_hook(partial(_note, taps, place)))
        yield


def joined_summaries(layers: Sequence[InnerLayer], taps: Sequence[Tensor | None], rows: int) -> Tensor:
    """Return the summaries that `watching` kept, end to end: [N, widths] in float64 on the CPU.

    A layer that the model's code has skipped, or given only some rows, has zeros.
    """
    parts = [torch.zeros(rows, 0, dtype=torch.float64)] if not layers else []
    for own, tap in zip(layers, taps, strict=False):
        whole = tap is not None and tap.shape[-2:] == (rows, own.values)
        values = tap.reshape(rows, own.values) if tap is not None and whole else torch.zeros(rows, own.values)
        parts.append(folded(values, _WIDEST))
    return torch.cat(parts, 1)


def _note(summaries: Any, key: Any, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    x = inputs[0] if inputs else None
    summaries[key] = _summary(layer, x) if isinstance(x, Tensor) and not x.is_nested and x.ndim > 1 else None


def _summary(layer: nn.Module, x: Tensor) -> Tensor:
    """Return each channel's mean and log variance over the positions, [N, 2 channels], or x if it has no positions."""
    if x.ndim == 2:
        return x.clone()
    positions = list(range(1, x.ndim - 1) if isinstance(layer, nn.Linear) else range(2, x.ndim))
    mean, square = x.mean(positions), (x * x).mean(positions)  # many times faster than torch.var_mean
    variance = (square - mean * mean).clamp(min=0) + _FLOOR * square.mean(1, keepdim=True) + 1e-12
    return torch.stack([mean, variance.log()], 2).flatten(1)

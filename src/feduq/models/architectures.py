"""The built-in networks, each a function of the spec, one row's shape and the number of outputs.

Their layers' names are part of the saved-model format.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from torch import Tensor, nn

from feduq.errors import FeduqError
from feduq.models.fourier_features import FourierFeatures
from feduq.models.window_summaries import BesideSummaries, Summaries

_WIDEST = 1024


@dataclass(frozen=True)
class ModelSpec:
    """The description from which a built-in network is built again. Of the user's own it gives only the name."""

    name: str
    hidden: tuple[int, ...] = ()
    width: int = 0
    dropout: float = 0.0
    head: str | None = None
    rowwise: bool = False  # GroupNorm in place of BatchNorm, so that no row's gradient depends on the others
    # Members share a large frozen base, and a frozen BatchNorm stays in evaluation mode. Stored formats 1 have False.
    frozen_base: bool = False
    # `cnn1d` takes a mean over each of these. One alone could not tell a window's end, which has its label.
    time_parts: Literal[1, 2] = 1
    summaries: Summaries | None = None  # of a window, which `cnn1d` then reads too


def linear(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build one linear layer on the flattened input: logistic or linear regression."""
    dropout = [nn.Dropout(spec.dropout)] if spec.dropout else []  # on a backbone's features
    return nn.Sequential(nn.Flatten(), *dropout, nn.Linear(math.prod(shape), outputs))


def kernel(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build a linear layer on `spec.width` random Fourier features, which approximates a kernel machine."""
    return nn.Sequential(nn.Flatten(), FourierFeatures(math.prod(shape), spec.width), nn.Linear(spec.width, outputs))


def mlp(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build a multilayer perceptron with the layers of `spec.hidden`, each followed by ReLU and dropout."""
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise((math.prod(shape), *spec.hidden)):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True), nn.Dropout(spec.dropout)]
    return nn.Sequential(*layers, nn.Linear(spec.hidden[-1], outputs))


def cnn(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build three convolutions and a linear layer. Each doubling of the image past 32 pixels adds a convolution."""
    channels, height, width = _image(spec, shape, smallest=1)
    layers: list[nn.Module] = []
    depth = max(3, math.ceil(math.log2(max(height, width) / 4)))
    for level in range(depth):
        after = spec.width * 2 ** min(level, 2)
        layers += [
            nn.Conv2d(channels, after, 3, padding=1, bias=False),
            nn.MaxPool2d(2, ceil_mode=True),
            _norm(spec, after),
            nn.ReLU(inplace=True),
        ]
        channels, height, width = after, -(-height // 2), -(-width // 2)
    # With no hidden layer, the distance score sees strokes and textures, and not only what parts the classes.
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(spec.dropout), nn.Linear(channels * height * width, outputs))


def cnn1d(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build three strided convolutions over time, their mean over time, and a linear layer.

    A signal is taken as an image of one line, for which the engines have their fast paths. Each fourfold of its length
    past 128 adds a convolution.
    """
    if len(shape) != 2 or spec.width > _WIDEST:
        raise FeduqError(
            f"cnn1d needs floats of the shape N×C×T or a table with window, and a width of at most {_WIDEST:,}. "
            f"A row has the shape {shape}."
        )
    channels, length = shape
    layers: list[nn.Module] = [nn.Unflatten(2, (1, length))]
    extra = max(0, math.ceil(math.log(length / 128, 4) - 1e-9))
    for level, stride in enumerate([4] * extra + [2, 2, 2]):
        after = spec.width * min(2, 1 + level)
        layers += [
            nn.Conv2d(channels, after, (1, 5), (1, stride), (0, 2), bias=False),
            _norm(spec, after),
            nn.ReLU(inplace=True),
        ]
        channels = after
    layers, features = [*layers, nn.AdaptiveAvgPool2d((1, spec.time_parts)), nn.Flatten()], spec.time_parts * channels
    if spec.summaries is None:
        return nn.Sequential(*layers, nn.Dropout(spec.dropout), nn.Linear(features, outputs))
    return BesideSummaries(nn.Sequential(*layers), features, shape[0], spec.summaries, spec.dropout, outputs)


def resnet9(spec: ModelSpec, shape: tuple[int, ...], outputs: int) -> nn.Module:
    """Build David Page's ResNet-9: eight convolutions, of which two pairs are residual, and a linear head."""
    channels, w = _image(spec, shape, smallest=8)[0], spec.width
    return nn.Sequential(
        _block(spec, channels, w),
        _block(spec, w, 2 * w, pool=True),
        _Residual(spec, 2 * w),
        _block(spec, 2 * w, 4 * w, pool=True),
        _block(spec, 4 * w, 8 * w, pool=True),
        _Residual(spec, 8 * w),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        _Scale(0.125),  # maxima of sums are large, and would saturate the softmax at the start
        nn.Dropout(spec.dropout),
        nn.Linear(8 * w, outputs),
    )


BUILT_IN = {"linear": linear, "kernel": kernel, "mlp": mlp, "cnn": cnn, "cnn1d": cnn1d, "resnet9": resnet9}


def _image(spec: ModelSpec, shape: tuple[int, ...], smallest: int) -> tuple[int, ...]:
    """Return the shape, having checked that it is of a large enough image and that the width is allowed."""
    if len(shape) != 3 or min(shape[1:]) < smallest:
        raise FeduqError(
            f"{spec.name} needs images of at least {smallest}×{smallest} (uint8 N×H×W or N×H×W×C, or float "
            f"N×C×H×W), but a row has shape {shape}. Use the model mlp."
        )
    if spec.width > _WIDEST:
        raise FeduqError(f"The width of {spec.name} is at most {_WIDEST:,}.")
    return shape


def _norm(spec: ModelSpec, channels: int) -> nn.Module:
    """Build BatchNorm, or GroupNorm if the spec is rowwise.

    A group has at least two channels, since the last layers may see a single pixel.
    """
    return nn.GroupNorm(math.gcd(channels, channels // 2, 8), channels) if spec.rowwise else nn.BatchNorm2d(channels)


def _block(spec: ModelSpec, before: int, after: int, pool: bool = False) -> nn.Module:
    convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
    pooling = [nn.MaxPool2d(2)] if pool else []
    return nn.Sequential(convolution, *pooling, _norm(spec, after), nn.ReLU(inplace=True))


class _Residual(nn.Module):
    """Two convolution blocks whose output is added to their input."""

    def __init__(self, spec: ModelSpec, channels: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(_block(spec, channels, channels), _block(spec, channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class _Scale(nn.Module):
    """A layer that multiplies its input by a constant."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, x: Tensor) -> Tensor:
        return x * self.factor

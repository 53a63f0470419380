"""Networks for CIFAR-10 that learn much from few epochs.

Three ideas come from Keller Jordan's airbench: a whitening first layer, convolutions that start as the identity, and
BatchNorm with a fixed scale and a fast bias. The whitening here is a fixed basis, since no worker sees all images.
"""

import torch
import torch.nn.functional as F
from torch import nn


def small():
    return Net((32, 128, 128), 0.1)


def small_without_dropout():
    return Net((32, 128, 128), 0.0)


def wide():
    return Net((128, 384, 512), 0.1)


def wide_without_dropout():
    return Net((128, 384, 512), 0.0)


class Net(nn.Module):
    def __init__(self, widths, dropout):
        super().__init__()
        self.stem = whitening()
        self.stages = nn.ModuleList(map(stage, (self.stem.out_channels, *widths), widths))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(sum(widths), 10)

    def forward(self, x):
        # The head also reads the early stages, so that the distance score sees texture as well as class.
        x, features = F.gelu(self.stem(x)), []
        for layers in self.stages:
            x = layers(x)
            pool = F.max_pool2d if layers is self.stages[-1] else F.avg_pool2d
            features.append(pool(x, x.shape[-1]).flatten(1))
        return self.head(self.dropout(torch.cat(features, 1) / 6))


def whitening():
    """2×2 Haar filters of brightness and two colour differences, each with both signs.

    Photographs have little energy in edges and less in coloured ones, which the gains make up for.
    """
    space = torch.tensor([[[1, 1], [1, 1]], [[1, -1], [1, -1]], [[1, 1], [-1, -1]], [[1, -1], [-1, 1]]]) / 2
    colour = F.normalize(torch.tensor([[1.0, 1, 1], [1, 0, -1], [1, -2, 1]]))
    gains = {(0, 0): 1.25, (0, 1): 6, (0, 2): 6, (0, 3): 16, (1, 0): 4, (1, 1): 24, (1, 2): 24, (2, 0): 10}
    filters = torch.stack([gain * colour[c, :, None, None] * space[s] for (c, s), gain in gains.items()])
    layer = nn.Conv2d(3, 2 * len(filters), 2).requires_grad_(False)
    layer.weight.copy_(torch.cat([filters, -filters]))
    layer.bias.copy_(-0.47 * layer.weight.sum((1, 2, 3)))  # grey gives 0
    return layer


def stage(before, after):
    first, second = convolution(before, after), convolution(after, after)
    return nn.Sequential(first, nn.MaxPool2d(2), Norm(after), nn.GELU(), second, Norm(after), nn.GELU())


def convolution(before, after):
    layer = nn.Conv2d(before, after, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:before])
    return layer


class Norm(nn.BatchNorm2d):
    """Its bias counts twice, and so learns four times as fast."""

    def __init__(self, channels):
        super().__init__(channels, momentum=0.2)
        self.weight.requires_grad_(False)

    def forward(self, x):
        options = {"training": self.training, "momentum": self.momentum, "eps": self.eps}
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, 2 * self.bias, **options)

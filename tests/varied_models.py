"""Small modules of many kinds, on which the engines are compared, and rows for them."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Functional(nn.Module):
    """Residual, in place, with a scalar weight, an unused layer and a buffer that is assigned anew."""

    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.randn(6, 6) / 3), nn.Parameter(torch.tensor(0.5))
        self.unused, self.norm, self.head = nn.Linear(2, 2), nn.LayerNorm(6), nn.Linear(6, 3, bias=False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x):
        self.calls = self.calls + self.training
        h = F.gelu(F.linear(x, self.weight)) * self.gain
        h += torch.tanh(x @ self.weight)
        return self.head(self.norm(h + x))


class Skips(nn.Module):
    """Uses a ReLU's output both pooled and whole, and views what is channels-last in the batched engine."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(8, 4, 3, stride=2, padding=1, groups=2)
        self.head = nn.Linear(36, 3)

    def forward(self, x):
        h = self.a(x)
        F.relu(h, inplace=True)
        with torch.no_grad():
            h.mean()  # the first use must not decide whether the ReLU has a gradient
        pooled = F.interpolate(F.max_pool2d(h, 2), scale_factor=2)
        h = self.b(torch.cat([h, pooled], dim=1)).relu()
        return self.head(h.view(h.size(0), -1))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.layer(x).mean(1))


class Centred(nn.Linear):
    """Its rows affect each other, so padding would change them."""

    def forward(self, x):
        return super().forward(x - x.mean(0) / 2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(1, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.lstm(x.unsqueeze(2))[0][:, -1])


def convolutional(norm):
    layers = [nn.Conv2d(2, 4, 3, padding=1, bias=False), norm, nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 1)]
    return nn.Sequential(*layers, nn.Tanh(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def normed():
    return nn.Sequential(nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5, eps=0.1), nn.Tanh(), nn.Linear(5, 3))


def signal():
    return nn.Sequential(nn.Conv1d(2, 3, 3, bias=False), nn.BatchNorm1d(3), nn.SiLU(), nn.Flatten(), nn.Linear(9, 3))


MODELS = {
    "mlp": ((6,), lambda: nn.Sequential(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))),
    "batch norm": ((6,), normed),
    "functional": ((6,), Functional),
    "rows interact": ((6,), lambda: Centred(6, 3)),
    "convolution, batch norm": ((2, 6, 6), lambda: convolutional(nn.BatchNorm2d(4))),
    "convolution, group norm": ((2, 6, 6), lambda: convolutional(nn.GroupNorm(2, 4))),
    "skips": ((2, 6, 6), Skips),
    "signal": ((2, 5), signal),
    "attention": ((3, 4), Attention),
    "embedding": ((3,), lambda: nn.Sequential(nn.Embedding(5, 2, padding_idx=3), nn.Flatten(), nn.Linear(6, 3))),
}


def data_for(name, sizes, seed):
    rng, shape = np.random.default_rng(seed), MODELS[name][0]
    draw = (lambda s: rng.integers(0, 5, s)) if name == "embedding" else rng.standard_normal
    return [(draw((size, *shape)), np.arange(size) % 3) for size in sizes]

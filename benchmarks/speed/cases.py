"""The workloads of the speed benchmark. Only torch and numpy are imported, so every peer can load this file."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

LR, MOMENTUM = 0.01, 0.9


def mlp(inputs, hidden):
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden), nn.ReLU(), nn.Linear(hidden, 10)
    )


class ResidualMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(32, 64), nn.Linear(64, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = F.relu(self.first(x))
        return self.head(x + F.relu(self.second(x)))


def two_convolutions():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


class ResNet9(nn.Module):
    """The layers of feduq's built-in resnet9, for the contenders that do not have feduq."""

    def __init__(self, width=24):
        super().__init__()

        def block(before, after, *pool):
            convolution = nn.Conv2d(before, after, 3, padding=1, bias=False)
            return nn.Sequential(convolution, *pool, nn.BatchNorm2d(after), nn.ReLU(inplace=True))

        w, pool = width, nn.MaxPool2d(2)
        self.stem = nn.Sequential(block(3, w), block(w, 2 * w, pool))
        self.early = nn.Sequential(block(2 * w, 2 * w), block(2 * w, 2 * w))
        self.middle = nn.Sequential(block(2 * w, 4 * w, pool), block(4 * w, 8 * w, pool))
        self.late = nn.Sequential(block(8 * w, 8 * w), block(8 * w, 8 * w))
        self.head = nn.Linear(8 * w, 10)

    def forward(self, x):
        x = self.stem(x)
        x = self.middle(x + self.early(x))
        return self.head(0.125 * F.adaptive_max_pool2d(x + self.late(x), 1).flatten(1))


@dataclass(frozen=True)
class Case:
    title: str
    model: Callable[[], nn.Module]
    shape: tuple[int, ...]
    workers: int
    rows: int  # for each worker, on average
    batch: int
    rounds: int  # that are timed at a go
    present: int | None = None  # workers in a round, if not all
    dirichlet: float | None = None  # of the workers' sizes
    device: str = "cpu"

    def data(self):
        """One (x, y) of tensors for each worker. The labels are a linear function of the random input."""
        rng, total = np.random.default_rng(0), self.workers * self.rows
        x = rng.standard_normal((total, *self.shape), np.float32)
        y = (x.reshape(total, -1) @ rng.standard_normal((x[0].size, 10), np.float32)).argmax(1)
        sizes = np.full(self.workers, self.rows)
        if self.dirichlet:
            sizes = 1 + rng.multinomial(total - self.workers, rng.dirichlet(np.full(self.workers, self.dirichlet)))
        return list(zip(*(torch.from_numpy(part).split(sizes.tolist()) for part in (x, y)), strict=True))


small = partial(mlp, 32, 64)
CASES = {
    "mlp": Case("100 × 320, MLP 32-64-64-10, batch 32", small, (32,), 100, 320, 32, 4),
    "unequal": Case("The same, sizes from Dirichlet 0.5", small, (32,), 100, 320, 32, 4, dirichlet=0.5),
    "residual": Case("100 × 320, residual MLP, batch 32", ResidualMLP, (32,), 100, 320, 32, 4),
    "sampled": Case("1,000 × 50, 50 a round, residual MLP, batch 10", ResidualMLP, (32,), 1000, 50, 10, 16, 50),
    "wide": Case("20 × 1,000, MLP 784-128-128-10, batch 50", partial(mlp, 784, 128), (784,), 20, 1000, 50, 5),
    "convolutions": Case("50 × 100, two convolutions, batch 10", two_convolutions, (1, 28, 28), 50, 100, 10, 3),
    "resnet9": Case("20 × 250, resnet9 of width 24, batch 25", ResNet9, (3, 32, 32), 20, 250, 25, 1),
}

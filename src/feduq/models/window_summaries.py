"""The network for the windows of a log: convolutions for fast signals, and beside them summaries for slow ones.

With few recordings, a convolution has too little from which to learn that a mean or a trend is what counts.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HIDDEN = 128


@dataclass(frozen=True)
class Summaries:
    """What the network must know of a window's channels."""

    numbers: int  # that come first
    anchor: int | None = None  # the target's own past. The first output is then the change from its last value.


class BesideSummaries(nn.Module):
    """Joins the `features` of the convolutions with those that two hidden layers make of a window's summaries."""

    def __init__(
        self, convolutions: nn.Module, features: int, channels: int, own: Summaries, dropout: float, outputs: int
    ) -> None:
        super().__init__()
        self.numbers, self.anchor, self.convolutions = own.numbers, own.anchor, convolutions
        self.summaries = nn.Sequential(
            nn.Linear(2 * channels + 4 * own.numbers, _HIDDEN),
            nn.ReLU(inplace=True),
            nn.Dropout(dropout),
            nn.Linear(_HIDDEN, _HIDDEN),
            nn.ReLU(inplace=True),
        )
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(features + _HIDDEN, outputs))

    def forward(self, x: Tensor) -> Tensor:
        features = [self.convolutions(x), self.summaries(summaries(x, self.numbers))]
        outputs: Tensor = self.head(torch.cat(features, 1))
        return outputs if self.anchor is None else outputs + F.pad(x[:, self.anchor, -1:], (0, outputs.shape[1] - 1))


def summaries(x: Tensor, numbers: int) -> Tensor:
    """Return each channel's last value and its mean, of windows [N, C, T].

    The first channels are `numbers`. They add the means of the last eighth and third, a trend and a spread.
    """
    mean, values, length = x.mean(2), x[:, :numbers], x.shape[2]
    eighth, third = (values[:, :, -max(1, length // part) :].mean(2) for part in (8, 3))
    spread = ((values - mean[:, :numbers, None]).square().mean(2) + 1e-4).sqrt()
    return torch.cat([x[:, :, -1], mean, eighth, third, 2 * (third - mean[:, :numbers]), spread], 1)

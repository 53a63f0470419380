"""The coordinate-wise trimmed mean and median (Yin et al.): for each weight, the mean of the middle values."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


@dataclass
class TrimmedMean:
    """The aggregator that cuts off each weight's largest and smallest deltas, and takes the mean of the rest.

    It holds all deltas until `result`, and counts all workers the same.
    """

    share: float  # of the workers that is cut off at each end. With 0.5, the median is left
    robust: bool = True
    _deltas: list[Tensor] = field(default_factory=list)

    def add(self, workers: Sequence[str], weights: Tensor, deltas: Tensor) -> None:
        self._deltas.append(deltas)

    def result(self) -> Tensor:
        deltas = torch.cat(self._deltas)
        cut = min((len(deltas) - 1) // 2, max(1, int(self.share * len(deltas))))
        # numpy sorts short rows several times as fast as torch does.
        middle = np.sort(deltas.cpu().numpy(), axis=0)[cut : len(deltas) - cut]
        return torch.from_numpy(middle).mean(0).to(deltas.device)

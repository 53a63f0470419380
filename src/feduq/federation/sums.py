"""Adding up the workers' statistics, and moments that do not cancel."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.federation.protocol import Statistic


def total(replies: Iterable[tuple[str, Statistic]]) -> Statistic:
    """The sum, key by key and at any depth."""
    result: Statistic = {}
    for _, statistic in replies:
        _add(result, statistic)
    return result


def _add(result: Statistic, statistic: Statistic) -> None:
    for key, value in statistic.items():
        if isinstance(value, dict):
            _add(result.setdefault(key, {}), value)
        else:
            result[key] = result[key] + value if key in result else value


@dataclass(frozen=True)
class Moments:
    """Count, mean and summed squared deviation. Plain sums of squares would cancel for large means."""

    count: Tensor
    mean: Tensor
    deviation: Tensor

    @staticmethod
    def of(values: Tensor) -> "Moments":
        """Of each column of [N, columns]."""
        mean = values.mean(0)
        return Moments(torch.full_like(mean, len(values)), mean, (values - mean).square_().sum(0))

    def __add__(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque's pairwise update."""
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / count.clamp(min=1)
        deviation = self.deviation + other.deviation + gap**2 * self.count * share
        return Moments(count, self.mean + gap * share, deviation)

    @property
    def variance(self) -> Tensor:
        return self.deviation / self.count.clamp(min=1)

    def pack(self) -> Tensor:
        return torch.stack([self.count, self.mean, self.deviation])

    @staticmethod
    def merge(packed: Iterable[Tensor]) -> "Moments":
        first, *rest = (Moments(*part) for part in packed)
        return sum(rest, first)


class Welford:
    """Running mean and population variance of the first rows of a matrix, which may become fewer."""

    def __init__(self, start: Tensor) -> None:
        self.mean, self._deviation = start.clone(), torch.zeros_like(start)
        self._count = start.new_zeros(len(start), 1)

    def add(self, values: Tensor) -> None:
        rows = len(values)
        gap = values - self.mean[:rows]
        self.mean[:rows].addcdiv_(gap, self._count[:rows].add_(1))
        self._deviation[:rows].addcmul_(gap, values - self.mean[:rows])

    @property
    def variance(self) -> Tensor:
        return (self._deviation / self._count.clamp(min=1)).clamp_(min=0)

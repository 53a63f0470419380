"""`ood_score`: how far rows lie from those of training, at the last layer and at the layers before it.

A weak network maps strange pictures onto the middle of its last layer's features, while its early layers still see
their contrast and texture. So the score joins a Mahalanobis distance for each layer with how unsure the answer is.
Each part's logarithm is scaled so that held-out rows have 1 at its median and 2 at its 90th percentile.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feduq.calibration.conformal import Histogram
from feduq.calibration.mahalanobis import Distance
from feduq.calibration.scaling import logs

_LAST_WEIGHT, _SPREAD_WEIGHT = 0.5, 1.0  # beside 1 for all inner layers together
_NARROWEST, _LARGEST_LOG = 0.01, 700.0


@dataclass(frozen=True)
class Detector:
    """The first member's distances, or with folds each member's, which were fitted on just the rows that trained it."""

    distances: tuple[Distance, ...]  # at the last layer
    layers: tuple[tuple[Distance, ...], ...] = ()  # for each inner layer, the same
    scales: Tensor | None = None  # [3, parts]: their medians, widths and weights; with None, the last layer decides
    own_rows: int = 0  # while thresholds are set: the rows, these among them, by which the inputs were standardised

    def __post_init__(self) -> None:
        """Raise ValueError for parts that do not belong together, so that a site rejects a request with them."""
        scaled = self.scales is None or self.scales.shape == (3, self.parts)
        if not (self.distances and scaled and all(len(own) == len(self.distances) for own in self.layers)):
            raise ValueError("the parts of the detector do not fit together")

    @property
    def parts(self) -> int:
        """The number of the score's parts: the last layer's distance, each inner layer's, and the spread."""
        return len(self.layers) + 2

    @property
    def widths(self) -> list[int]:
        """The number of values that each inner layer's distance takes."""
        return [own[0].means.shape[1] for own in self.layers]

    def __call__(self, features: Tensor, layers: Tensor, x: Tensor, inputs: int) -> Tensor:
        """Return the distance at the last layer and at each inner one, [N, 1 + layers], as the members' geometric mean.

        `features` and `layers` are [members, N, values]. The first `inputs` of the network's input `x` count as well.
        """
        each = []
        x = as_if_new(x, self.own_rows) if self.own_rows and inputs else x
        for member, last in enumerate(self.distances):
            inner = zip(self.layers, layers[member].split(self.widths, 1) if self.layers else (), strict=True)
            found = [last(last.vectors(features[member], x, inputs)), *(own[member](part) for own, part in inner)]
            each.append(torch.stack(found, 1))
        return each[0] if len(each) == 1 else torch.stack(each).log().mean(0).exp()

    def score(self, distances: Tensor, spread: Tensor) -> Tensor:
        """Join the distances and how unsure each answer is, [N], into one score of at least 0, [N]."""
        if self.scales is None:
            return distances[:, 0].clone()
        median, width, weight = self.scales
        # A network is surest of absurd input, so a very low part must not make up for a high one.
        return ((1 + (log_parts(distances, spread) - median) / width).clamp(min=0) * weight).sum(1)

    def scaled(self, found: Histogram, with_spread: bool) -> "Detector":
        """Return the detector whose parts are scaled by a histogram of the `log_parts`, with one group for each."""
        edges = [[own.edge(int(share * own.weights.sum())) for share in (0.5, 0.9)] for own in found.tallies()]
        median, high = torch.tensor(edges, dtype=torch.float64).clamp(-_LARGEST_LOG, _LARGEST_LOG).T
        last, spread = (_LAST_WEIGHT, _SPREAD_WEIGHT) if with_spread else (_LAST_WEIGHT + _SPREAD_WEIGHT, 0)
        weights = [last, *[1 / len(self.layers)] * len(self.layers), spread]
        scales = torch.stack([median, (high - median).clamp(min=_NARROWEST), median.new_tensor(weights)])
        return replace(self, scales=scales)

    def of_fold(self, number: int) -> "Detector":
        """Return the detector of that member alone."""
        member = slice(number, number + 1)
        return replace(self, distances=self.distances[member], layers=tuple(own[member] for own in self.layers))


def as_if_new(x: Tensor, rows: int) -> Tensor:
    """Return standardised values on the scale that the other rows alone give, as a new row's values are.

    A value that outweighs all others was only rounded into the scale. So its part of the variance counts twice, which
    errs on the safe side, and it is at most doubled.
    """
    return x / (1 - 2 * x.square() / rows).clamp(min=0.25).sqrt()


def log_parts(distances: Tensor, spread: Tensor) -> Tensor:
    """Return the logarithms of the score's parts, [N, parts]."""
    return logs(torch.cat([distances, spread[:, None]], 1)).clamp(max=_LARGEST_LOG)

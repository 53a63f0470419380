"""Measuring how far rows lie from those of training."""

from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.calibration.mahalanobis import Distance


@dataclass(frozen=True)
class Detector:
    """The first member's distance, or with folds each member's, which was fitted on just the rows that trained it."""

    distances: tuple[Distance, ...]

    def __post_init__(self) -> None:
        """Raise ValueError for a detector of nothing, so that a site rejects a request with it."""
        if not self.distances:
            raise ValueError("the detector has no distance")

    def __call__(self, features: Tensor, x: Tensor, inputs: int) -> Tensor:
        """Return the geometric mean of the members' distances, [N], from their `features` [members, N, D].

        The first `inputs` of the network's input `x` count as well.
        """
        each = [own(own.vectors(features[member], x, inputs)) for member, own in enumerate(self.distances)]
        return each[0] if len(each) == 1 else torch.stack(each).log().mean(0).exp()

    def of_fold(self, number: int) -> "Detector":
        """Return the detector of that member alone."""
        return Detector(self.distances[number : number + 1])

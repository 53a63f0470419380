"""The map from a model's raw answers to calibrated ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from feduq.calibration.temperature import logs


@dataclass(frozen=True)
class Scaling:
    """A temperature T and a bias for each of the K outputs. An empty bias is zero.

    Probabilities become softmax(log p̄ / T + bias). In regression the mean becomes mean / T + bias[0], and the standard
    deviation is multiplied by exp(bias[1]).
    """

    temperature: float = 1.0
    bias: tuple[float, ...] = ()

    def logits(self, probabilities: Tensor) -> Tensor:
        """Return the logits of the calibrated probabilities, [N, K], from the raw ones."""
        return logs(probabilities) / self.temperature + self._bias

    def undone(self, probabilities: Tensor) -> Tensor:
        """Return the raw probabilities [N, K] that calibrated ones came from."""
        return ((logs(probabilities) - self._bias) * self.temperature).softmax(-1)

    def then(self, slope: float, shift: Sequence[float] = ()) -> "Scaling":
        """Return the scaling whose logits are `slope` times those of this one, plus `shift`."""
        bias = self._bias * slope + Scaling(bias=tuple(shift))._bias
        return Scaling(self.temperature / slope, tuple(bias.tolist()) if self.bias or shift else ())

    def gaussian(self, mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
        """Return the calibrated means and standard deviations [N] of a regression."""
        shift, stretch = self._bias.expand(2)
        return mean / self.temperature + shift, std * stretch.exp()

    @property
    def _bias(self) -> Tensor:
        return torch.tensor(self.bias or (0.0,), dtype=torch.float64)

"""The information that the user's `on_round` gets after each round, and the reading of its answer."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from feduq.inference.predictor import Predictor


@dataclass(frozen=True)
class RoundInfo:
    """The state of training after one round, as `on_round` gets it. Its constructor is internal.

    Attributes:
        round: The round that has just ended, counted from 1.
        rounds: The number of rounds that the run has if nothing stops it.
        loss: The workers' mean training loss in this round. It is None under `epsilon`, where the loss is a secret.
        method: The method that is being trained. Methods that build on `global` share its rounds. Those come once,
            under the name of the first of them to run, and a stop ends them for all.
        seed: The seed of this repeat.
    """

    round: int
    rounds: int
    loss: float | None
    method: str
    seed: int
    _predictor: Callable[[bool], Predictor] = field(repr=False)

    def predictor(self, calibrate: bool = True) -> Predictor:
        """Give the members as they are after this round, without the method's posterior. Training is not affected.

        Calibration passes over all training rows once. Without it the predictor is ready at once, and has no
        temperature, `distance`, sets or statuses.
        """
        return self._predictor(calibrate)


def wants_to_stop(answer: object) -> bool:
    """Return whether `on_round` answered True. A number does not stop the run, since a call that logs may give one."""
    return (isinstance(answer, bool | np.bool_) or getattr(answer, "dtype", None) is torch.bool) and bool(answer)

"""The schedule of the learning rate over the rounds, and the effect of momentum on the length of a step."""

import math

from feduq.config.settings import TrainingSettings


def rate_factor(round_: int, rounds: int, schedule: str, warmup: float) -> float:
    """Return the share of the peak rate in a round, counted from 0. It is never 0, so no round is wasted."""
    rising = min(rounds, round(warmup * rounds if warmup < 1 else warmup))
    if round_ < rising:
        return (round_ + 1) / (rising + 1)
    done = (round_ - rising) / (rounds - rising)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[schedule]


def momentum_gain(momentum: float, steps: float) -> float:
    """Return how much further a steady gradient carries SGD in a step, on average, if its momentum starts at zero."""
    return (1 - momentum * (1 - momentum**steps) / (steps * (1 - momentum))) / (1 - momentum)


def momentum_factor(settings: TrainingSettings, steps: int) -> float:
    """Return the factor by which momentum lengthens a step, in a round of that many steps."""
    return 1 / (1 - settings.momentum) if settings.keep_momentum else momentum_gain(settings.momentum, steps)


def rounded(rate: float) -> float:
    """Round a rate to two significant digits."""
    return float(f"{rate:.2g}")

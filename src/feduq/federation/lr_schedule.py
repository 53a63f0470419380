"""The schedule of the learning rate over the rounds, and the effect of momentum on the length of a step."""

import math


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

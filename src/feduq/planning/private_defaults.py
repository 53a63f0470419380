"""Choosing the batch size, the steps, the rounds and the rate of a job with epsilon."""

import math
from dataclasses import replace
from typing import NamedTuple

from feduq.config.settings import CLIP, DELTA, Settings
from feduq.errors import warn
from feduq.federation.schedules import momentum_factor, rounded
from feduq.schema.schema import Schema

_WITHOUT_CONVOLUTIONS = ("linear", "kernel", "mlp")


class _Defaults(NamedTuple):
    """The defaults of a kind of model under noise."""

    total_noise: float  # how far the noise may move each weight in all
    longest_step: float  # of a step, as the rate times the clipping norm and the factor of momentum
    share: float = 0.1  # of the rows in a step
    steps: int = 100
    local_steps: int = 2


def with_noise(settings: Settings, row_counts: list[int], schema: Schema, began: int, server_gain: float) -> Settings:
    """Return the settings with a private job's defaults. `began` is the format of the job's checkpoint.

    Noise favours few steps on many rows, at a rate that lets it move each weight by a set distance in all.
    """
    assert settings.epsilon
    defaults, log_delta, clip = (
        _defaults(settings, schema, began),
        math.log(settings.delta or DELTA),
        settings.clip or CLIP,
    )
    mean = sum(row_counts) / len(row_counts)
    batch_size = settings.batch_size or math.ceil(defaults.share * mean)
    local_steps = None if settings.local_epochs else settings.local_steps or defaults.local_steps
    each = local_steps or (settings.local_epochs or 1) * math.ceil(mean / batch_size)
    rounds = max(5, math.ceil(defaults.steps / each)) if settings.rounds is None else settings.rounds
    # The run is about as private as one Gaussian release of this signal-to-noise ratio (Bun and Steinke).
    ratio = math.sqrt(2) * (math.sqrt(settings.epsilon - log_delta) - math.sqrt(-log_delta))
    step = (
        defaults.total_noise
        * ratio
        * sum(row_counts)
        / math.sqrt(len(row_counts))
        / max(defaults.steps / 4, rounds * each)
    )
    rate = min(defaults.longest_step, step) / clip / momentum_factor(settings, each) / server_gain
    if settings.optimizer == "sgd" and settings.lr and settings.lr > 3 * rate:
        warn(f"At this epsilon, lr {settings.lr:g} lets in much noise. Left open, it would be {rounded(rate):g}.")
    lr = settings.lr or (None if settings.optimizer == "adamw" else rounded(rate))
    return replace(settings, batch_size=batch_size, local_steps=local_steps, rounds=rounds, lr=lr)


def _defaults(settings: Settings, schema: Schema, began: int) -> _Defaults:
    """Return the defaults for the model. Kept momentum spreads a step over ten, and so bears a longer one."""
    flat = len(schema.encoder.shape) == 1
    if began < 3 or not settings.keep_momentum:
        return _Defaults(0.15 if flat else 0.04, 2.0)
    if flat:
        return _Defaults(0.15, 10.0, 0.05, 400, 8)
    # A convolution uses each weight many times, so noise in it does more harm.
    return _Defaults(0.22, 15.0, 0.05, 400, 8) if settings.model in _WITHOUT_CONVOLUTIONS else _Defaults(0.04, 10.0)

"""Choosing the workers' optimiser and the server's, with the rounds that suit them, where the user left them open."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median

from feduq.config.config_file import ADAMW, MUON_STEPS
from feduq.config.settings import PLAIN_TRAINING, Settings
from feduq.federation.schedules import rounded
from feduq.preprocessing.number_encoding import LARGE_TABLE
from feduq.schema.schema import Schema

SKEWED = 0.1  # the `target_skew` from which the workers count as different
_ROWS_FOR_ADAMW = 256  # of the median worker; a smaller one learns its own rows by heart within a round
_ROUNDS, _LEAST_STEPS = 200, 8
LEAST_IMAGE_STEPS = 400  # in all
_LEAST_DECAY, _DECAY_ROWS = 0.1, 1500
_SKEWED_RATE = 0.02
_LORA_RATE, _LORA_ROUNDS, _LORA_STEPS = 0.01, 25, 4
# A user who sets one of these has an optimiser in mind, and the value would not suit another.
_OF_AN_OPTIMIZER = (*PLAIN_TRAINING, "lr", "server_lr", "sync_threshold")


def choose_optimizers(settings: Settings, row_counts: list[int], schema: Schema, skew: Callable[[], float]) -> Settings:
    """Return the settings with the optimisers that suit the data. Where plain training does, they stay as they are.

    `skew` asks the workers, and is called only if the choice depends on it.
    """
    if settings.momentum != Settings.momentum or any(getattr(settings, name) is not None for name in _OF_AN_OPTIMIZER):
        return settings
    if settings.epsilon:
        return replace(settings, keep_momentum=True)
    usual = usual_steps(epoch_steps(row_counts, settings.batch_size or 32))
    if settings.lora:
        adamw = replace(settings, lr=_LORA_RATE, weight_decay=0.01, **ADAMW)
        return _with_rounds(adamw, max(_LORA_ROUNDS, math.ceil(usual / _LORA_STEPS)), _LORA_STEPS)
    steps = max(_LEAST_STEPS, math.ceil(usual / _ROUNDS))
    large = sum(row_counts) >= LARGE_TABLE and median(row_counts) >= _ROWS_FOR_ADAMW
    if settings.model == "mlp" and schema.encoder.expands and large and skew() < SKEWED:
        decay = rounded(max(_LEAST_DECAY, _DECAY_ROWS / sum(row_counts)))  # as a prior, it counts less beside more rows
        return _with_rounds(replace(settings, weight_decay=decay, **ADAMW), _ROUNDS, steps)
    # Long local training ends near a worker's own optimum, and must not be lengthened. Nor must an attacker's step.
    in_epochs = settings.local_epochs or (settings.rounds is not None and not settings.local_steps)
    short = not in_epochs and (settings.local_steps or steps) <= MUON_STEPS
    if settings.model in ("cnn", "cnn1d", "resnet9") and short and settings.aggregator == "mean" and not settings.clip:
        settings = replace(settings, server_optimizer="muon")
        if settings.local_steps is None and steps == _LEAST_STEPS and skew() >= SKEWED:
            # GroupNorm learns more slowly than BatchNorm, so the same rounds get twice the steps.
            rounds = math.ceil(max(LEAST_IMAGE_STEPS, usual) / steps)
            return replace(settings, rounds=rounds, local_steps=2 * steps, lr=_SKEWED_RATE)
    return settings


def epoch_steps(row_counts: list[int], batch_size: int) -> int:
    """Return the steps in an epoch of a worker of mean size."""
    return math.ceil(sum(row_counts) / len(row_counts) / batch_size)


def usual_steps(epoch: int) -> int:
    """Return the steps of six epochs, cut to 20,000 but not below one epoch."""
    return max(min(6 * epoch, 20_000), epoch)


def _with_rounds(settings: Settings, rounds: int, steps: int) -> Settings:
    """Return the settings with those rounds and local steps, unless the user has said how long to train."""
    if (settings.rounds, settings.local_steps, settings.local_epochs) != (None, None, None):
        return settings
    return replace(settings, rounds=rounds, local_steps=steps)

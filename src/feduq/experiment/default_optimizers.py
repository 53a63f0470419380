"""Choosing the workers' optimiser and the server's, with the rounds that suit them, where the user left them open."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from feduq.config.settings import PLAIN_TRAINING, Settings
from feduq.preprocessing.number_encoding import LARGE_TABLE
from feduq.schema.schema import Schema

SKEWED = 0.1  # the `target_skew` from which the workers count as different
_ROWS_FOR_ADAMW = 256  # of the median worker; a smaller one learns its own rows by heart within a round
_FEW_STEPS = 16
_ADAMW: dict[str, Any] = {"optimizer": "adamw", "keep_momentum": True, "weight_decay": 0.1}
_LORA: dict[str, Any] = {"lr": 0.002, "weight_decay": 0.01}
_LORA_ROUNDS, _LORA_EPOCHS, _LORA_STEPS = 25, 5, 4
# A user who sets one of these has an optimiser in mind, and the value would not suit another.
_OF_AN_OPTIMIZER = (*PLAIN_TRAINING, "lr", "swag_lr", "server_lr", "sync_threshold")


def choose_optimizers(settings: Settings, row_counts: list[int], schema: Schema, skew: Callable[[], float]) -> Settings:
    """Return the settings with the optimisers that suit the data. Where plain training does, they stay as they are.

    `skew` asks the workers, and is called only if the choice depends on it.
    """
    if settings.momentum != Settings.momentum or any(getattr(settings, name) is not None for name in _OF_AN_OPTIMIZER):
        return settings
    if settings.epsilon:
        return replace(settings, keep_momentum=True)
    if settings.lora:
        rounds = max(
            _LORA_ROUNDS, math.ceil(_LORA_EPOCHS * fmean(row_counts) / (settings.batch_size or 32) / _LORA_STEPS)
        )
        return _with_rounds(replace(settings, **_ADAMW | _LORA), rounds, _LORA_STEPS)
    large = sum(row_counts) >= LARGE_TABLE and median(row_counts) >= _ROWS_FOR_ADAMW
    if settings.model == "mlp" and schema.encoder.expands and large and skew() < SKEWED:
        return _with_rounds(replace(settings, **_ADAMW), 200, 8)
    # Long local training ends near a worker's own optimum, and must not be lengthened. Nor must an attacker's step.
    short = (
        settings.local_epochs is None and (settings.local_steps or (math.inf if settings.rounds else 0)) <= _FEW_STEPS
    )
    if settings.model in ("cnn", "cnn1d", "resnet9") and short and settings.aggregator == "mean" and not settings.clip:
        return replace(settings, server_optimizer="muon")
    return settings


def _with_rounds(settings: Settings, rounds: int, steps: int) -> Settings:
    """Return the settings with those rounds and local steps, unless the user has said how long to train."""
    if (settings.rounds, settings.local_steps, settings.local_epochs) != (None, None, None):
        return settings
    return replace(settings, rounds=rounds, local_steps=steps)

"""Choosing the settings that the user left open, from the data's kind and size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from feduq.config.settings import CLIP, DELTA, PLAIN_TRAINING, ResolvedSettings, Settings, TrainingSettings
from feduq.errors import FeduqError, warn
from feduq.experiment.default_optimizers import SKEWED
from feduq.federation.lr_schedule import momentum_gain
from feduq.federation.server_optimizers.registry import SERVER_OPTIMIZERS
from feduq.models.architectures import BUILT_IN, ModelSpec
from feduq.schema.schema import Schema

_TAKES: dict[str, dict[str, Any]] = {
    "linear": {},
    "kernel": {"width": 1024},
    "mlp": {"hidden": (128, 128), "dropout": 0.1},
    "cnn": {"width": 16, "dropout": 0.1, "norm": None},
    "resnet9": {"width": 64, "dropout": 0.1, "norm": None},
}
_PRIVATE_SHARE, _PRIVATE_STEPS, _PRIVATE_LOCAL_STEPS = 0.1, 100, 2
_FEW_PRIVATE_ROWS = 4000  # under noise, hidden layers need more
_FLAT_DRIFT, _IMAGE_DRIFT, _LONGEST_STRIDE = 0.15, 0.04, 2.0


def choose_model(settings: Settings, schema: Schema, rows: int, skew: Callable[[], float]) -> Settings:
    """Return the settings with a built-in model in place of `auto`, and with the defaults of its size and its layers.

    `skew` asks the workers how much their targets differ.
    """
    name = settings.model
    if name == "auto":
        large_images = schema.encoder.kind == "image" and min(schema.encoder.shape[1:]) >= 16
        name = "cnn" if large_images and settings.hidden is None else "mlp"
        if (
            name == "mlp"
            and settings.epsilon
            and rows < _FEW_PRIVATE_ROWS
            and not (settings.hidden or settings.dropout)
        ):
            name = "linear"
    if name not in BUILT_IN:
        return settings
    values = {key: getattr(settings, key) for key in ("hidden", "width", "dropout", "norm")}
    for key, value in values.items():
        if value and key not in _TAKES[name]:
            raise FeduqError(f"The model {name} has no {key}. Leave it out, or choose another model.")
    if "norm" in _TAKES[name]:
        if settings.clip and settings.norm == "batch":
            raise FeduqError("BatchNorm mixes the rows of a step, so no row's gradient can be clipped. Leave norm out.")
        # BatchNorm would normalise by each worker's own few classes.
        values["norm"] = settings.norm or ("group" if settings.clip or skew() >= SKEWED else "batch")
    return replace(settings, model=name, **_TAKES[name] | {k: v for k, v in values.items() if v is not None})


def model_spec(settings: Settings) -> ModelSpec:
    """Return the description from which workers build the network."""
    shape = settings.hidden or (), settings.width or 0, settings.dropout or 0.0
    return ModelSpec(settings.model, *shape, settings.head, bool(settings.clip) or settings.norm == "group")


def choose_training(settings: Settings, row_counts: list[int], schema: Schema, own_optimizer: bool) -> ResolvedSettings:
    """Resolve the open settings of training, such as the rounds, the local steps and the rates."""
    settings = replace(
        settings, **{name: own for name, own in PLAIN_TRAINING.items() if getattr(settings, name) is None}
    )
    cheap = len(schema.encoder.shape) == 1
    if settings.epsilon:
        settings = _with_noise(settings, settings.epsilon, row_counts, _FLAT_DRIFT if cheap else _IMAGE_DRIFT)
    batch_size = settings.batch_size or 32
    epoch = math.ceil(sum(row_counts) / len(row_counts) / batch_size)  # steps of a worker of mean size
    # A small table is overfitted long before a network has learnt images of the same number.
    least = min(1000, round(6 * math.sqrt(sum(row_counts)))) if cheap else 400
    steps = max(least, min(6 * epoch, 20_000), epoch)
    rounds, local_epochs, local_steps = settings.rounds, settings.local_epochs, settings.local_steps
    if local_epochs is None and local_steps is None:
        if rounds is not None:
            local_epochs = 1
        elif cheap and settings.optimizer == "sgd" and not own_optimizer:
            local_steps = math.ceil(steps / 400)  # sites of a table differ most, and drift apart within a few steps
        else:
            local_steps = max(8, math.ceil(steps / 200))  # an optimiser that starts afresh needs some steps
    each = local_steps or (local_epochs or 1) * epoch
    rounds = max(5, math.ceil(steps / each)) if rounds is None else rounds
    carry = _carry(settings, each)
    lr = settings.lr or (0.003 if settings.optimizer == "adamw" else _rounded(min(0.3, 0.4 / carry)))
    swag_gain = momentum_gain(settings.momentum, settings.swag_steps) / carry if settings.optimizer == "sgd" else 1
    chosen: dict[str, Any] = {
        "batch_size": batch_size,
        "rounds": rounds,
        "local_epochs": local_epochs,
        "local_steps": local_steps,
        "lr": lr,
        "server_lr": settings.server_lr or SERVER_OPTIMIZERS[str(settings.server_optimizer)].default_lr,
        "swag_lr": settings.swag_lr or _rounded(lr / 5 / swag_gain),
        "swag_rounds": settings.swag_rounds or min(20, max(5, rounds // 4)),
        "members": settings.members or (len(row_counts) if len(row_counts) in (2, 3) else 4),
    }
    return ResolvedSettings(**vars(settings) | chosen)


def _with_noise(settings: Settings, epsilon: float, row_counts: list[int], drift: float) -> Settings:
    """Return the settings with a private job's defaults for the batch size, the steps, the rounds and the rate.

    Noise favours few steps on many rows, at a rate that lets it move each weight by about `drift` in all.
    """
    log_delta, clip = math.log(settings.delta or DELTA), settings.clip or CLIP
    mean = sum(row_counts) / len(row_counts)
    batch_size = settings.batch_size or math.ceil(_PRIVATE_SHARE * mean)
    local_steps = None if settings.local_epochs else settings.local_steps or _PRIVATE_LOCAL_STEPS
    each = local_steps or (settings.local_epochs or 1) * math.ceil(mean / batch_size)
    rounds = max(5, math.ceil(_PRIVATE_STEPS / each)) if settings.rounds is None else settings.rounds
    # The run is about as private as one Gaussian release of this signal-to-noise ratio (Bun and Steinke).
    ratio = math.sqrt(2) * (math.sqrt(epsilon - log_delta) - math.sqrt(-log_delta))
    stride = drift * ratio * sum(row_counts) / math.sqrt(len(row_counts)) / max(_PRIVATE_STEPS / 4, rounds * each)
    rate = min(_LONGEST_STRIDE, stride) / clip / _carry(settings, each)
    if settings.optimizer == "sgd" and settings.lr and settings.lr > 3 * rate:
        warn(f"At this epsilon, lr {settings.lr:g} lets in much noise. Left open, it would be {_rounded(rate):g}.")
    lr = settings.lr or (None if settings.optimizer == "adamw" else _rounded(rate))
    return replace(settings, batch_size=batch_size, local_steps=local_steps, rounds=rounds, lr=lr)


def _carry(settings: TrainingSettings, steps: int) -> float:
    """Return the factor by which momentum lengthens a step, in a round of that many steps."""
    return 1 / (1 - settings.momentum) if settings.keep_momentum else momentum_gain(settings.momentum, steps)


def _rounded(rate: float) -> float:
    """Round a rate to two significant digits."""
    return float(f"{rate:.2g}")

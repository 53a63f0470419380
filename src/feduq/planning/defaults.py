"""Choosing the settings that the user left open, from the data's kind and size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from feduq.config.settings import PLAIN_TRAINING, ResolvedSettings, Settings
from feduq.encoders.array import holds_signals
from feduq.encoders.encoder import Encoder
from feduq.errors import FeduqError
from feduq.federation.schedules import momentum_factor, momentum_gain, rounded
from feduq.federation.server_optimizers import SERVER_OPTIMIZERS, extrapolation
from feduq.models.architectures import BUILT_IN, ModelSpec
from feduq.planning.default_optimizers import LEAST_IMAGE_STEPS, epoch_steps, usual_steps
from feduq.planning.private_defaults import with_noise
from feduq.schema.schema import Schema

_TAKES: dict[str, dict[str, Any]] = {
    "linear": {},
    "kernel": {"width": 1024},
    "mlp": {"hidden": (128, 128), "dropout": 0.1},
    "cnn": {"width": 16, "dropout": 0.1, "norm": None},
    "cnn1d": {"width": 32, "dropout": 0.1, "norm": "group"},
    "resnet9": {"width": 64, "dropout": 0.1, "norm": None},
}
_FEW_PRIVATE_ROWS = 4000  # under noise, hidden layers need more


def choose_model(settings: Settings, schema: Schema, rows: int, norm: Callable[[], str]) -> Settings:
    """Return the settings with a built-in model in place of `auto`, and with the defaults of its size and its layers.

    `norm` gives the normalisation that suits the workers, and is called only for a model that has any.
    """
    name = _suitable_model(settings, schema.encoder, rows) if settings.model == "auto" else settings.model
    if name not in BUILT_IN:
        return settings
    if schema.encoder.kind == "fields":
        raise FeduqError(f"The built-in models take one tensor, and not {schema.encoder}. Pass a model of your own.")
    takes: dict[str, Any] = _TAKES[name] | ({"dropout": 0.1} if name == "linear" and schema.encoder.pretrained else {})
    values = {key: getattr(settings, key) for key in ("hidden", "width", "dropout", "norm")}
    for key, value in values.items():
        if value and key not in takes:
            raise FeduqError(f"The model {name} has no {key}. Leave it out, or choose another model.")
    if "norm" in takes:
        if settings.clip and settings.norm == "batch":
            raise FeduqError("BatchNorm mixes the rows of a step, so no row's gradient can be clipped. Leave norm out.")
        values["norm"] = settings.norm or takes["norm"] or ("group" if settings.clip else norm())
    return replace(settings, model=name, **takes | {k: v for k, v in values.items() if v is not None})


def _suitable_model(settings: Settings, encoder: Encoder, rows: int) -> str:
    """Return the built-in model that `auto` stands for."""
    if settings.hidden:
        return "mlp"
    if encoder.pretrained or set(settings.methods or [settings.method]) == {"one-round"}:
        return "linear"
    if encoder.kind == "window" or holds_signals(encoder):
        return "cnn1d"
    if encoder.kind == "image" and min(encoder.shape[1:]) >= 16:
        return "cnn"
    return "linear" if settings.epsilon and rows < _FEW_PRIVATE_ROWS and not settings.dropout else "mlp"


def model_spec(settings: Settings) -> ModelSpec:
    """Return the description from which workers build the network."""
    shape = settings.hidden or (), settings.width or 0, settings.dropout or 0.0
    return ModelSpec(settings.model, *shape, settings.head, bool(settings.clip) or settings.norm == "group")


def choose_training(
    settings: Settings, row_counts: list[int], schema: Schema, own_optimizer: bool, began: int
) -> ResolvedSettings:
    """Resolve the open settings of training, such as the rounds, the local steps and the rates.

    `began` is the format of the job's checkpoint, whose defaults it keeps.
    """
    settings = replace(
        settings, **{name: own for name, own in PLAIN_TRAINING.items() if getattr(settings, name) is None}
    )
    cheap = len(schema.encoder.shape) == 1 and schema.encoder.kind != "fields"
    server = str(settings.server_optimizer)
    server_lr = settings.server_lr or SERVER_OPTIMIZERS[server].default_lr
    server_gain = extrapolation(server, server_lr)
    if settings.epsilon:
        settings = with_noise(settings, row_counts, schema, began, server_gain)
    batch_size = settings.batch_size or 32
    epoch = epoch_steps(row_counts, batch_size)
    # A small table is overfitted long before a network has learnt images of the same number.
    least = min(1000, round(6 * math.sqrt(sum(row_counts)))) if cheap else LEAST_IMAGE_STEPS
    steps = max(least, usual_steps(epoch))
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
    gain = momentum_factor(settings, each)
    lr = settings.lr or rounded((0.003 if settings.optimizer == "adamw" else min(0.3, 0.4 / gain)) / server_gain)
    swag_gain = momentum_gain(settings.momentum, settings.swag_steps) / gain if settings.optimizer == "sgd" else 1
    chosen: dict[str, Any] = {
        "batch_size": batch_size,
        "rounds": rounds,
        "local_epochs": local_epochs,
        "local_steps": local_steps,
        "lr": lr,
        "server_lr": server_lr,
        "swag_lr": settings.swag_lr or rounded(lr * server_gain / 5 / swag_gain),
        "swag_rounds": settings.swag_rounds or min(20, max(5, rounds // 4)),
        "members": settings.members or (len(row_counts) if len(row_counts) in (2, 3) else 4),
    }
    return ResolvedSettings(**vars(settings) | chosen)

"""Choosing the settings that the user left open, from the data's kind and size."""

import math
from dataclasses import replace
from typing import Any

from feduq.config.settings import Settings
from feduq.data.schema import Schema
from feduq.errors import FeduqError
from feduq.models.builtin import BUILT_IN, ModelSpec

_TAKES: dict[str, dict[str, Any]] = {
    "linear": {},
    "mlp": {"hidden": (128, 128), "dropout": 0.1},
    "cnn": {"width": 16, "dropout": 0.1},
    "resnet9": {"width": 64, "dropout": 0.1},
}


def choose_model(settings: Settings, schema: Schema) -> Settings:
    name = settings.model
    if name == "auto":
        large_images = schema.kind == "image" and min(schema.shape[1:]) >= 16
        name = "cnn" if large_images and settings.hidden is None else "mlp"
    if name not in BUILT_IN:
        return settings
    values = {key: getattr(settings, key) for key in ("hidden", "width", "dropout")}
    for key, value in values.items():
        if value and key not in _TAKES[name]:
            raise FeduqError(f"The model {name} has no {key}. Leave it out, or choose another model.")
    return replace(settings, model=name, **_TAKES[name] | {k: v for k, v in values.items() if v is not None})


def model_spec(settings: Settings) -> ModelSpec:
    return ModelSpec(settings.model, settings.hidden or (), settings.width or 0, settings.dropout or 0.0)


def choose_training(settings: Settings, sizes: list[int]) -> Settings:
    """Train for some epochs but never for few steps, and average often: drift costs more than it saves."""
    epoch = math.ceil(sum(sizes) / len(sizes) / settings.batch_size)  # steps of a worker of mean size
    steps = max(400, min(5 * epoch, 20_000), epoch)
    rounds, local_epochs, local_steps = settings.rounds, settings.local_epochs, settings.local_steps
    if local_epochs is None and local_steps is None:
        if rounds is None:
            local_steps = math.ceil(steps / 100)
        else:
            local_epochs = 1
    if rounds is None:
        rounds = max(5, math.ceil(steps / (local_steps or (local_epochs or 1) * epoch)))
    lr = settings.lr or (0.003 if settings.optimizer == "adamw" else 0.05)
    return replace(
        settings,
        rounds=rounds,
        local_epochs=local_epochs,
        local_steps=local_steps,
        lr=lr,
        swag_lr=settings.swag_lr or lr / 5,
        members=settings.members or (len(sizes) if len(sizes) in (2, 3) else 4),
    )

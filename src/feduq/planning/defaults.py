"""Choosing the settings that the user left open, from the data's kind and size."""

import math
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

from feduq.checkpoints.migrations import Rules
from feduq.config.config_file import ADAMW, MUON_STEPS
from feduq.config.settings import CLIP, DELTA, PLAIN_TRAINING, ResolvedSettings, Settings
from feduq.data.tables.column_names import key
from feduq.encoders.array import holds_signals
from feduq.encoders.encoder import Encoder
from feduq.errors import FeduqError, warn
from feduq.federation.schedules import momentum_factor, momentum_gain, rounded
from feduq.federation.server_optimizers import SERVER_OPTIMIZERS, extrapolation
from feduq.models.architectures import BUILT_IN, ModelSpec
from feduq.models.window_summaries import Summaries
from feduq.preprocessing.number_encoding import HUGE_TABLE, LARGE_TABLE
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
SKEWED = 0.1  # the `target_skew` from which the workers count as different
_VERY_SKEWED = 0.5  # from which a second local step costs accuracy, as where each worker is one patient
_ROWS_FOR_ADAMW = 256  # of the median worker; a smaller one learns its own rows by heart within a round
_ROUNDS, _LEAST_STEPS = 200, 8
_LEAST_IMAGE_STEPS = 400  # in all
_LEAST_DECAY, _DECAY_ROWS = 0.1, 1500
_WINDOWS_IN_A_STEP, _WINDOW_EPOCHS, _MOST_WINDOWS, _LEAST_WINDOW_STEPS = 96, 5, 200_000, 640
# A table whose target has chosen the bins needs few passes. More rows make a step of all workers larger.
_HUGE_RATE, _HUGE_EPOCHS, _HUGE_ROUNDS, _LEAST_HUGE_STEP = 0.01, 2.5, 100, 640
_SKEWED_RATE = 0.02
_LORA_RATE, _LORA_ROUNDS, _LORA_STEPS = 0.01, 25, 4
# A user who sets one of these has an optimiser in mind, and the value would not suit another.
_OF_AN_OPTIMIZER = (*PLAIN_TRAINING, "lr", "server_lr", "sync_threshold")
_WITHOUT_CONVOLUTIONS = ("linear", "kernel", "mlp")


def choose_model(settings: Settings, schema: Schema, rows: int, signals: bool, norm: Callable[[], str]) -> Settings:
    """Return the settings with a built-in model in place of `auto`, and with the defaults of its size and its layers.

    `signals` may go to `cnn1d`. `norm` gives the workers' normalisation, and is called only for a model that has any.
    """
    name = _suitable_model(settings, schema.encoder, rows, signals) if settings.model == "auto" else settings.model
    if name not in BUILT_IN:
        return settings
    if schema.encoder.field_names:
        raise FeduqError(f"The built-in models take one tensor, and not {schema.encoder}. Pass a model of your own.")
    takes: dict[str, Any] = _TAKES[name] | ({"dropout": 0.1} if name == "linear" and schema.encoder.pretrained else {})
    values = {own: getattr(settings, own) for own in ("hidden", "width", "dropout", "norm")}
    for own, value in values.items():
        if value and own not in takes:
            raise FeduqError(f"The model {name} has no {own}. Leave it out, or choose another model.")
    if "norm" in takes:
        if settings.clip and settings.norm == "batch":
            raise FeduqError("BatchNorm mixes the rows of a step, so no row's gradient can be clipped. Leave norm out.")
        values["norm"] = settings.norm or takes["norm"] or ("group" if settings.clip else norm())
    return replace(settings, model=name, **takes | {k: v for k, v in values.items() if v is not None})


def _suitable_model(settings: Settings, encoder: Encoder, rows: int, signals: bool) -> str:
    """Return the built-in model that `auto` stands for."""
    if settings.hidden or (holds_signals(encoder) and not signals):
        return "mlp"
    if encoder.pretrained or set(settings.methods or [settings.method]) == {"one-round"}:
        return "linear"
    few = settings.epsilon and rows < _FEW_PRIVATE_ROWS and not settings.dropout
    return encoder.suited_model or ("linear" if few else "mlp")


def model_spec(settings: Settings, encoder: Encoder, rules: Rules) -> ModelSpec:
    """Return the description from which workers build the network."""
    spec = ModelSpec(settings.model, settings.hidden or (), settings.width or 0, settings.dropout or 0.0, settings.head)
    spec = replace(spec, rowwise=bool(settings.clip) or settings.norm == "group", frozen_base=rules.frozen_base)
    if (numbers := encoder.summarised_channels) is not None:
        sensors = [key(own.name) for own in encoder.table_features if own.kind == "number"]
        anchored = settings.target_scale == "linear" and (target := key(settings.target or "")) in sensors
        spec = replace(spec, summaries=Summaries(numbers, sensors.index(target) if anchored else None))
    return replace(spec, time_parts=2) if "window" in encoder.settings else spec


def for_model(schema: Schema, settings: Settings, built_in: bool) -> Schema:
    """Return a saved model's schema with only the bins and the scaling that this job's model takes."""
    binned = settings.numbers == "bins" or (built_in and not settings.numbers)
    encoder = schema.encoder if binned else schema.encoder.without_bins()
    return replace(schema, encoder=encoder if built_in else replace(encoder, mean=(), std=()))


def choose_training(
    settings: Settings,
    row_counts: list[int],
    schema: Schema,
    own: bool,
    rules: Rules,
    skew: Callable[[], float],
    folds: bool = False,
) -> ResolvedSettings:
    """Resolve the open settings of training, such as the rounds and the rates. `own` marks the user's optimiser.

    With `folds`, a round costs several times the traffic, so there are fewer.
    """
    settings = settings if own else choose_optimizers(settings, row_counts, schema, rules, skew)
    settings = replace(settings, **{k: v for k, v in PLAIN_TRAINING.items() if getattr(settings, k) is None})
    cheap = len(schema.encoder.shape) == 1 and not schema.encoder.field_names
    server = str(settings.server_optimizer)
    server_lr = settings.server_lr or SERVER_OPTIMIZERS[server].default_lr
    server_gain = extrapolation(server, server_lr)
    if settings.epsilon:
        settings = _with_noise(settings, row_counts, schema, rules, server_gain)
    batch_size = settings.batch_size or 32
    epoch = _epoch_steps(row_counts, batch_size)
    # A small table is overfitted long before a network has learnt images of the same number.
    least = min(1000, round(6 * math.sqrt(sum(row_counts)))) if cheap else _LEAST_IMAGE_STEPS
    steps = max(least, _usual_steps(epoch))
    rounds, local_epochs, local_steps = settings.rounds, settings.local_epochs, settings.local_steps
    if local_epochs is None and local_steps is None:
        if rounds is not None:
            local_epochs = 1
        elif cheap and settings.optimizer == "sgd" and not own:
            # Sites of a table differ most, and drift apart within a few steps.
            local_steps = max(2 if folds and skew() < _VERY_SKEWED else 1, math.ceil(steps / 400))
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


def choose_optimizers(
    settings: Settings, row_counts: list[int], schema: Schema, rules: Rules, skew: Callable[[], float]
) -> Settings:
    """Return the settings with the optimisers that suit the data. Where plain training does, they stay as they are.

    `skew` asks the workers, and is called only if the choice depends on it.
    """
    if settings.momentum != Settings.momentum or any(getattr(settings, name) is not None for name in _OF_AN_OPTIMIZER):
        return settings
    if settings.epsilon:
        return replace(settings, keep_momentum=True)
    usual = _usual_steps(_epoch_steps(row_counts, settings.batch_size or 32))
    if settings.lora:
        adamw = replace(settings, lr=_LORA_RATE, weight_decay=0.01, **ADAMW)
        return _with_rounds(adamw, max(_LORA_ROUNDS, math.ceil(usual / _LORA_STEPS)), _LORA_STEPS)
    if settings.model == "cnn1d" and schema.encoder.expands:
        return _for_windows(settings, row_counts)
    steps = max(_LEAST_STEPS, math.ceil(usual / _ROUNDS))
    large = sum(row_counts) >= LARGE_TABLE and median(row_counts) >= _ROWS_FOR_ADAMW
    if settings.model == "mlp" and schema.encoder.expands and large and skew() < SKEWED:
        if sum(row_counts) >= HUGE_TABLE and rules.huge_tables:
            step = max(_LEAST_HUGE_STEP, _HUGE_EPOCHS * sum(row_counts) / _HUGE_ROUNDS / _LEAST_STEPS)
            batch_size = settings.batch_size or 8 * math.ceil(step / len(row_counts) / 8)
            huge = replace(settings, lr=_HUGE_RATE, weight_decay=_LEAST_DECAY, batch_size=batch_size, **ADAMW)
            return _with_rounds(huge, _HUGE_ROUNDS, _LEAST_STEPS)
        decay = rounded(max(_LEAST_DECAY, _DECAY_ROWS / sum(row_counts)))  # as a prior, it counts less beside more rows
        return _with_rounds(replace(settings, weight_decay=decay, **ADAMW), _ROUNDS, steps)
    # Long local training ends near a worker's own optimum, and must not be lengthened. Nor must an attacker's step.
    in_epochs = settings.local_epochs or (settings.rounds is not None and not settings.local_steps)
    short = not in_epochs and (settings.local_steps or steps) <= MUON_STEPS
    if settings.model in ("cnn", "cnn1d", "resnet9") and short and settings.aggregator == "mean" and not settings.clip:
        settings = replace(settings, server_optimizer="muon")
        if settings.local_steps is None and steps == _LEAST_STEPS and skew() >= SKEWED:
            # GroupNorm learns more slowly than BatchNorm, so the same rounds get twice the steps.
            rounds = math.ceil(max(_LEAST_IMAGE_STEPS, usual) / steps)
            return replace(settings, rounds=rounds, local_steps=2 * steps, lr=_SKEWED_RATE)
    return settings


def _for_windows(settings: Settings, row_counts: list[int]) -> Settings:
    """Return the settings for a log. Its windows overlap, so a few passes over them are enough."""
    batch_size = settings.batch_size or min(32, max(8, _WINDOWS_IN_A_STEP // len(row_counts)))
    seen = min(_MOST_WINDOWS, _WINDOW_EPOCHS * sum(row_counts))
    steps = max(_LEAST_WINDOW_STEPS, seen / batch_size / len(row_counts))
    adamw = replace(settings, weight_decay=_LEAST_DECAY, batch_size=batch_size, **ADAMW)
    return _with_rounds(adamw, math.ceil(steps / _LEAST_STEPS), _LEAST_STEPS)


def _epoch_steps(row_counts: list[int], batch_size: int) -> int:
    """Return the steps in an epoch of a worker of mean size."""
    return math.ceil(sum(row_counts) / len(row_counts) / batch_size)


def _usual_steps(epoch: int) -> int:
    """Return the steps of six epochs, cut to 20,000 but not below one epoch."""
    return max(min(6 * epoch, 20_000), epoch)


def _with_rounds(settings: Settings, rounds: int, steps: int) -> Settings:
    """Return the settings with those rounds and local steps, unless the user has said how long to train."""
    if (settings.rounds, settings.local_steps, settings.local_epochs) != (None, None, None):
        return settings
    return replace(settings, rounds=rounds, local_steps=steps)


class _UnderNoise(NamedTuple):
    """The defaults of a kind of model under noise."""

    total_noise: float  # how far the noise may move each weight in all
    longest_step: float  # of a step, as the rate times the clipping norm and the factor of momentum
    share: float = 0.1  # of the rows in a step
    steps: int = 100
    local_steps: int = 2


def _with_noise(
    settings: Settings, row_counts: list[int], schema: Schema, rules: Rules, server_gain: float
) -> Settings:
    """Return the settings with a private job's defaults.

    Noise favours few steps on many rows, at a rate that lets it move each weight by a set distance in all.
    """
    assert settings.epsilon
    defaults, log_delta = _under_noise(settings, schema, rules), math.log(settings.delta or DELTA)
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
    rate = min(defaults.longest_step, step) / (settings.clip or CLIP) / momentum_factor(settings, each) / server_gain
    if settings.optimizer == "sgd" and settings.lr and settings.lr > 3 * rate:
        warn(f"At this epsilon, lr {settings.lr:g} lets in much noise. Left open, it would be {rounded(rate):g}.")
    lr = settings.lr or (None if settings.optimizer == "adamw" else rounded(rate))
    return replace(settings, batch_size=batch_size, local_steps=local_steps, rounds=rounds, lr=lr)


def _under_noise(settings: Settings, schema: Schema, rules: Rules) -> _UnderNoise:
    """Return the defaults for the model. Kept momentum spreads a step over ten, and so bears a longer one."""
    flat = len(schema.encoder.shape) == 1
    if not (rules.long_private_steps and settings.keep_momentum):
        return _UnderNoise(0.15 if flat else 0.04, 2.0)
    if flat:
        return _UnderNoise(0.15, 10.0, 0.05, 400, 8)
    # A convolution uses each weight many times, so noise in it does more harm.
    return _UnderNoise(0.22, 15.0, 0.05, 400, 8) if settings.model in _WITHOUT_CONVOLUTIONS else _UnderNoise(0.04, 10.0)

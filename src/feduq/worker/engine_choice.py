"""Choosing the engine and the precision. Rules decide, and not timings, so that a seed gives one result."""

import torch

from feduq.config.settings import Settings
from feduq.errors import FeduqError, warn
from feduq.models.network import Network
from feduq.models.vmap_check import for_training, trains_in_bfloat16
from feduq.worker.batched_dp_sgd import clipping_obstacle
from feduq.worker.engine import Loss, UserCode
from feduq.worker.per_sample_gradients import row_gradients

_BFLOAT16_PRODUCTS = 10_000_000  # for a row; below it, the casts cost more than the kernels gain


def choose_engine(settings: Settings, network: Network, user_code: UserCode, workers: int) -> tuple[str, str]:
    """Return the name of the engine to use and the reason, for the log. An engine that cannot work is refused."""
    # This refuses a model whose rows have no gradients of their own, before any budget is spent.
    gradients = row_gradients(network) if settings.clip else None
    if gradients and user_code.loss and not _is_rowwise(user_code.loss, network):
        raise FeduqError("Your loss for a row depends on the other rows of the batch, so it cannot be clipped.")
    if settings.engine == "loop":
        return "loop", "as asked"
    if settings.lora:
        obstacle: str | None = "the backbone runs one worker's adapters at a time"
    elif user_code.optimizer:
        obstacle = "your own optimiser steps one worker at a time"
    elif user_code.loss and not _is_rowwise(user_code.loss, network):
        obstacle = "your loss for a row depends on the other rows of the batch"
    else:
        obstacle = clipping_obstacle(network, gradients) if gradients else for_training(network).obstacle
    if settings.engine == "batched":
        if obstacle:
            raise FeduqError(f"The batched engine cannot be used: {obstacle}. Use the engine auto or loop.")
        return "batched", "as asked"
    if obstacle:
        return "loop", f"since {obstacle}"
    # Convolutions gain from the batched engine's order in memory even alone.
    if workers == 1 and not any(isinstance(layer, torch.nn.Conv2d) for layer in network.module.modules()):
        return "loop", "since one worker gains nothing from batching"
    return "batched", "since the model runs side by side and matches plain PyTorch in a trial step"


def choose_precision(settings: Settings, network: Network, engine: str) -> tuple[str, str]:
    """Return the precision to train in, float32 or bfloat16, and the reason, for the log."""
    if settings.clip:
        if settings.precision == "bfloat16":
            raise FeduqError("epsilon and clip work in float32. Leave precision out.")
        return "float32", "since clipping must be exact"
    native = has_bfloat16(network.device)
    if settings.precision == "bfloat16" and not native:
        warn("This hardware only emulates bfloat16, which is several times slower than float32.")
    if settings.precision != "auto":
        return settings.precision, "as asked"
    if not native:
        return "float32", "since the hardware has no bfloat16"
    if network.work.products < _BFLOAT16_PRODUCTS or not trains_in_bfloat16(network, engine == "batched"):
        return "float32", "since this model gains nothing from bfloat16"
    return "bfloat16", "since the hardware has it and the model is large"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device computes in bfloat16 natively, and not by emulation."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _is_rowwise(loss: Loss, network: Network) -> bool:
    """Test whether the loss gives each row the same value however the rows are batched."""
    schema, generator = network.schema, torch.Generator().manual_seed(0)
    outputs = torch.randn(7, schema.task.outputs, generator=generator).to(network.device)
    y = torch.tensor([0, 1, 1, 0, 1, 1, 1], dtype=schema.task.target_dtype, device=network.device)
    try:
        apart = torch.cat([loss(outputs[part], y[part]) for part in (slice(3), slice(3, None))])
        return torch.allclose(loss(outputs, y), apart, rtol=1e-4, atol=1e-6)
    except Exception:
        return False  # the loop engine reports what is wrong with it

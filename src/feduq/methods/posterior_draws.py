"""Posteriors from one member: dropout samples, and draws of the trainable weights as whole networks."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from feduq.federation.coordinator import Coordinator
from feduq.methods.method_spec import Fitted
from feduq.models.fixed_dropout import FixedDropout
from feduq.models.posterior import Posterior
from feduq.models.weight_layout import State
from feduq.seeds import stream
from feduq.statistics.second_moments import BatchNormSums

_ROWS = 4096  # over all workers: enough for BatchNorm's statistics, at a small share of an epoch's cost


def as_networks(fitted: Fitted, rest: State, weights: Iterable[Tensor], samples: int) -> State:
    """Return a state for each of that many rows of trainable `weights`, with the other tensors of `rest`.

    The rows are taken one at a time, so the draws of a large model need to be in memory only once.
    """
    draws = State.stack([rest] * samples)
    for floats, row in zip(draws.floats, weights, strict=True):
        floats[: len(row)] = row
    if fitted.coordinator.network.batch_norms:
        refresh_batch_norm(fitted, draws)
    return draws


def draws_around(fitted: Fitted, mean: State, offsets: Iterable[Tensor]) -> State:
    """Return the states whose trainable weights are those of `mean` plus each sample's offset, which is overwritten."""
    weights = (offset.add_(mean.floats[: len(offset)]) for offset in offsets)
    return as_networks(fitted, mean, weights, fitted.coordinator.settings.samples)


def normal_rows(fitted: Fitted, purpose: str, width: int) -> Iterator[Tensor]:
    """Yield the rows of `Fitted.normal` one at a time."""
    settings, device = fitted.coordinator.settings, fitted.coordinator.network.device
    generator = stream(settings.seed, purpose)
    return (torch.from_numpy(generator.standard_normal(width, "f")).to(device) for _ in range(settings.samples))


def refresh_batch_norm(fitted: Fitted, draws: State) -> None:
    """Have the workers measure BatchNorm's statistics under each draw, and write them into `draws`.

    Statistics that were gathered under other weights do not fit a draw.
    """
    coordinator = fitted.coordinator
    share = min(1.0, _ROWS / sum(coordinator.row_counts.values()))
    sums = fitted.total(BatchNormSums(draws, share, coordinator.settings.seed))
    views = coordinator.network.layout.views(draws)
    for layer, values in sums.items():
        count, first, second = values.unbind(1)  # [samples, channels] each
        prefix = f"{layer}." if layer else ""
        if f"{prefix}running_mean" in views and count.min() > 1:
            views[f"{prefix}running_mean"].copy_(first / count)
            views[f"{prefix}running_var"].copy_(((second - first**2 / count) / (count - 1)).clamp(min=0))


def dropout_posterior(fitted: Fitted) -> Posterior:
    """Return the first member as a posterior that predicts under `samples` dropout masks."""
    settings = fitted.coordinator.settings
    return Posterior(fitted.members[:1], dropout_samples=settings.samples, seed=settings.seed)


def dropout_obstacle(coordinator: Coordinator) -> str | None:
    """Return why dropout cannot give differing samples of this model, or None."""
    if FixedDropout(coordinator.network).exists:
        return None
    return "the model has no dropout with a rate above 0, so all its samples would be the same"

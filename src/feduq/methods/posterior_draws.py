"""Turning draws of the trainable weights into whole networks."""

from torch import Tensor

from feduq.methods.method_spec import Fitted
from feduq.models.weight_layout import State
from feduq.statistics.batch_norm_sums import BatchNormSums

_ROWS = 4096  # over all workers: enough for BatchNorm's statistics, at a small share of an epoch's cost


def as_networks(fitted: Fitted, rest: State, weights: Tensor) -> State:
    """Return a state for each row of trainable `weights`, [samples, trainable], with the other tensors of `rest`."""
    draws = State.stack([rest] * len(weights))
    draws.floats[:, : weights.shape[1]] = weights
    if fitted.coordinator.network.batch_norms:
        refresh_batch_norm(fitted, draws)
    return draws


def draws_around(fitted: Fitted, mean: State, offsets: Tensor) -> State:
    """Return the states whose trainable weights are those of `mean` plus each row of `offsets`.

    `offsets` is [samples, trainable], and is overwritten.
    """
    return as_networks(fitted, mean, offsets.add_(mean.floats[: offsets.shape[1]]))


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

"""Finding each row's own gradient for DP-SGD: from the layers where they allow it, or else with Opacus's hooks."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor, nn

from feduq.errors import Refusal, cause
from feduq.models.fixed_dropout import without_dropout
from feduq.models.network import Network
from feduq.models.vmap_check import probe_gradients, without_tf32
from feduq.models.vmap_forward import quietly
from feduq.privacy.accounting import load_opacus
from feduq.seeds import seeded
from feduq.worker.layer_gradients import LayerGradients
from feduq.worker.row_gradients import RowGradients, dense, without_in_place

_HARMLESS = ("Full backward hook is firing", "In CPU autocast")  # warnings of torch


class PerSampleGradients:
    """A copy of the network's module that records each row's gradient.

    Making it tests those gradients against plain autograd, and refuses a network for which they are wrong.
    """

    def __init__(self, network: Network) -> None:
        load_opacus()
        from opacus import GradSampleModule

        if network.batch_norms:
            raise Refusal(
                "BatchNorm mixes the rows of a batch, so no row's gradient can be clipped. Use GroupNorm, as a new "
                "built-in model does, or override train() to keep pretrained layers in evaluation mode."
            )
        self.module = without_in_place(network.copy().train())
        self.weights = network.layout.learnt_weights(self.module)
        self._paddings = paddings(self.module, self.weights)
        try:
            self._hooks = GradSampleModule(self.module, loss_reduction="sum", strict=False)
            problem = _try_out(self, network)
        except Exception as error:
            problem = f"Opacus cannot find them ({cause(error)[:160]})"
        if problem:
            raise Refusal(
                f"epsilon and clip need each row's own gradient, but {problem}. For recurrence and attention, use "
                "Opacus's DPLSTM, DPGRU and DPMultiheadAttention. Every layer must get the rows as its first "
                "dimension, and its output must not be changed in place, as by x += y."
            )

    def __call__(self, losses: Tensor) -> list[RowGradients]:
        """Backpropagate the losses [rows], and return the rows' gradients for each of `weights`."""
        with quietly(*_HARMLESS):
            losses.sum().backward()
        rows = [getattr(weight, "grad_sample", None) for weight in self.weights]
        for place, entry in self._paddings:  # Opacus lets them learn
            if (gradient := rows[place]) is not None:
                gradient[:, entry] = 0
        self._hooks.zero_grad(set_to_none=True)
        return [
            RowGradients(weight.new_zeros(len(losses), weight.numel()) if own is None else own.reshape(len(losses), -1))
            for weight, own in zip(self.weights, rows, strict=True)
        ]


def paddings(module: nn.Module, weights: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Return the embeddings' entries for padding, which never learn: the place in `weights`, and the index there."""
    places = {id(weight): place for place, weight in enumerate(weights)}
    return [
        (places[id(layer.weight)], layer.padding_idx)
        for layer in module.modules()
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag)
        if layer.padding_idx is not None and id(layer.weight) in places
    ]


def row_gradients(network: Network) -> LayerGradients | PerSampleGradients:
    """Return the fastest way to each row's gradient that passes the trial. A network that has none is refused."""
    gradients = _from_layers(network) or PerSampleGradients(network)
    if _mixes_rows(network):
        raise Refusal(
            "epsilon and clip need each row's own gradient, but in this model a row's output depends on other rows, "
            "of its batch or of earlier ones."
        )
    return gradients


def _from_layers(network: Network) -> LayerGradients | None:
    if not network.batch_norms and LayerGradients.suits(network.module):
        for channels_last in (True, False):
            with suppress(Exception):  # Opacus's way then says what is wrong
                gradients = LayerGradients(network, channels_last)
                if not (_try_out(gradients, network) or _try_out(gradients, network, 5)):
                    return gradients
    return None


@torch.no_grad()
def _mixes_rows(network: Network) -> bool:
    """Return whether some rows' outputs change with the rows beside them, over several steps with the same seed.

    It finds what three rows in one step cannot: mixing in large batches only, by chance, or through a running mean.
    """
    rows, steps = (32, 32) if network.work.values < 20_000 else (4, 2)
    watched, *others = network.example(3 * rows).split(rows)
    outputs = []
    for beside in others:
        module = network.copy().train()
        with seeded(0, device=network.device):
            outputs.append(torch.cat([module(torch.cat([watched, beside]))[:rows] for _ in range(steps)]))
    return bool((outputs[0] - outputs[1]).norm() > 1e-4 * outputs[0].norm())


@torch.enable_grad()
@without_tf32()
def _try_out(gradients: LayerGradients | PerSampleGradients, network: Network, rows: int = 3) -> str | None:
    """Compare the hooks with plain autograd on each row alone. Return what is wrong, or None if nothing is."""
    layout, plain, x = network.layout, network.copy().train(), network.example(rows)
    state = layout.read(plain, frozen=True)
    with seeded(0, device=network.device), without_dropout(), quietly(*_HARMLESS):
        # Weights that start at zero would hide the layers behind them.
        learnt = state.floats[: layout.trainable]
        learnt += 0.01 * torch.rand_like(learnt) - 0.005
        for module in (plain, gradients.module):
            layout.write(module, state)
        got = torch.cat([*map(dense, gradients(gradients.module(x.clone()).square().sum(1)))], 1)
        alone = [probe_gradients(plain(row[None].clone()), layout.learnt_weights(plain)) for row in x]
    wanted = torch.stack([torch.cat([part.flatten() for part in gradients]) for gradients in alone])
    after = layout.read(gradients.module, frozen=True)
    if not all(map(torch.equal, vars(after).values(), vars(state).values())):
        return "the model stores something of its input as it runs"
    if not (got - wanted).norm() <= 0.01 * wanted.norm():
        return "in this model a row's gradient in a batch differs from its gradient alone"
    return None

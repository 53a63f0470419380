"""The forward and backward pass of one training step, for a chunk of workers at once."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from feduq.models.network import Network
from feduq.models.vmap_forward import Stacked, Step
from feduq.worker.batched_optimizer import in_memory_order, in_module_order
from feduq.worker.engine import Loss
from feduq.worker.replay import Draw, Replayed

_REPLAYED_VALUES = 2**21  # of activations; in a larger step, Python's share of the time is small


class BatchedStep:
    """Finds the workers' gradients on a copy of the module. With `replay`, small steps are recorded and replayed."""

    def __init__(self, network: Network, losses: Loss, precision: str, replay: bool) -> None:
        layout, device = network.layout, network.device
        self._stacked, self._losses = Stacked(network.copy().train(), layout), losses
        self._names, self._learnt = list(layout.entries), len(layout.learnt)
        self._autocast = torch.autocast(device.type, torch.bfloat16) if precision == "bfloat16" else nullcontext()
        self._replayed = Replayed(self._gradients)
        self._replayed_rows = _REPLAYED_VALUES // network.work.values if replay else 0

    def __call__(
        self,
        masks: Draw,
        state: Sequence[Tensor],
        batch: tuple[Tensor, Tensor],
        share: Tensor,
        real: Tensor | None,
        totals: Tensor,
    ) -> Sequence[Tensor | None]:
        """Return each trainable weight's gradient, and add each worker's losses to `totals` [workers].

        `state` holds the tensors of the layout's entries, each [workers, ...], and the trainable ones in their order in
        memory. `batch` holds the inputs and targets of all workers end to end. `share` [workers, rows] is each row's
        share of its worker's loss, and `real` is 0 for padding, or None where there is none.
        """
        function = self._replayed if share.numel() <= self._replayed_rows else self._gradients
        return function(masks, *batch, share, totals, *state, *([] if real is None else [real]))

    @torch.enable_grad()
    def _gradients(
        self, masks: Draw, x: Tensor, y: Tensor, share: Tensor, totals: Tensor, *state: Tensor
    ) -> list[Tensor | None]:
        real = state[-1] if len(state) > len(self._names) else None
        leaves = [in_module_order(weight).detach().requires_grad_() for weight in state[: self._learnt]]
        tensors = dict(zip(self._names, (*leaves, *state[self._learnt :]), strict=False))
        with self._autocast:
            outputs = self._stacked(tensors, x.unflatten(0, share.shape), Step(real, masks))
        loss = self._losses(outputs.float().reshape(len(y), -1), y).view(share.shape)
        gradients = torch.autograd.grad(loss, leaves, share, allow_unused=True)
        totals.add_((loss.detach() if real is None else loss.detach() * real).sum(1))
        return [None if gradient is None else in_memory_order(gradient).contiguous() for gradient in gradients]

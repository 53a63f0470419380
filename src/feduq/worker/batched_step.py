"""The forward and backward pass of one training step, for a chunk of workers at once."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from feduq.models.network import Network
from feduq.models.purity import Bindings
from feduq.models.vmap_forward import Stacked, Step
from feduq.worker.batched_optimizer import differentiable, in_memory_order
from feduq.worker.engine import Loss
from feduq.worker.replay import Draw, Replayed
from feduq.worker.step_batches import Batch

_REPLAYED_VALUES = 2**21  # of activations; in a larger step, Python's share of the time is small


class BatchedStep:
    """Finds the workers' gradients on a copy of the module. With `replay`, small steps are recorded and replayed."""

    def __init__(self, network: Network, losses: Loss, precision: str, replay: bool) -> None:
        layout, device, module = network.layout, network.device, network.copy().train()
        self._stacked, self._losses = Stacked(module, layout), losses
        self._layout, self._bindings = layout, Bindings(module)
        self._autocast = torch.autocast(device.type, torch.bfloat16) if precision == "bfloat16" else nullcontext()
        self._replayed = Replayed(self._gradients)
        self._replayed_rows = _REPLAYED_VALUES // network.work.values if replay else 0

    def __call__(self, masks: Draw, state: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Return each row's loss, and each trainable weight's gradient.

        `state` holds the tensors of the layout's entries, each [workers, ...], and the trainable ones in their order in
        memory.
        """
        _, x, y, share, real = batch
        replay = share.numel() <= self._replayed_rows and self._bindings.unchanged()
        function = self._replayed if replay else self._gradients
        loss, *gradients = function(masks, x, y, share, *state, *([] if real is None else [real]))
        assert loss is not None
        return loss, gradients

    @torch.enable_grad()
    def _gradients(self, masks: Draw, x: Tensor, y: Tensor, share: Tensor, *state: Tensor) -> list[Tensor | None]:
        workers, entries = len(state[0]), len(self._layout.entries)
        real = state[entries].view(workers, -1) if len(state) > entries else None
        tensors, leaves = differentiable(self._layout, state[:entries])
        with self._autocast:
            outputs = self._stacked(tensors, x.unflatten(0, (workers, -1)), Step(real, masks))
        loss = self._losses(outputs.float().reshape(len(y), -1), y)
        gradients = torch.autograd.grad(loss, leaves, share, allow_unused=True)
        return [loss.detach(), *(None if own is None else in_memory_order(own).contiguous() for own in gradients)]

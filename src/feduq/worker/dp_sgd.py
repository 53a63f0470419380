"""DP-SGD (Abadi et al.): the loop engine, with each row's gradient clipped, and noise on their sum."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from feduq.federation.protocol import LocalTraining
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import secret_uniform
from feduq.worker.engine import Loss, UserCode, WorkItem, WorkResult
from feduq.worker.layer_gradients import LayerGradients
from feduq.worker.loop_engine import LoopEngine
from feduq.worker.per_sample_gradients import row_gradients
from feduq.worker.row_gradients import clipped_sum

_VALUES = 2**22  # of the rows' gradients and activations at a time


class DpSgdEngine(LoopEngine):
    """A loop engine that clips each row's gradient to `plan.clip`, and adds noise if the plan has `noise`."""

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        super().__init__(network, encoded, user_code)
        self._gradients = row_gradients(network)
        self._module = self._gradients.module
        stored = network.layout.trainable
        if isinstance(self._gradients, LayerGradients) and network.work.products <= stored:
            stored = 0  # each weight is used once for a row, so the layers are linear and store no gradients
        self._rows_at_once = max(8, _VALUES // (stored + network.work.values))

    def _train(self, item: WorkItem, plan: LocalTraining) -> WorkResult:
        result, trainable = super()._train(item, plan), self._network.layout.trainable
        # Only the optimiser's steps have noise, so nothing else of the module leaves.
        floats = torch.cat([result.state.floats[0, :trainable], item.start.floats[trainable:]])
        return replace(result, state=State(floats, item.start.integers)[None])

    def _losses(self, plan: LocalTraining) -> Loss:
        """Return the loss function, under which a row whose label is no class has a gradient of zero.

        Such a row still takes the same path as the others.
        """
        losses = super()._losses(plan)
        if not self._network.schema.classes:
            return losses
        return lambda outputs, y: losses(outputs, y.clamp(min=0)) * (y >= 0)

    def _backward(
        self, step: range, losses_of: Callable[[range], Tensor], item: WorkItem, plan: LocalTraining
    ) -> Tensor:
        assert plan.clip is not None
        weights, device = self._gradients.weights, self._network.device
        total, loss = torch.zeros(self._network.layout.trainable, device=device), torch.zeros((), device=device)
        for start in step[:: self._rows_at_once]:
            losses = losses_of(range(start, min(start + self._rows_at_once, step.stop)))
            total += clipped_sum(self._gradients(losses), plan.clip)
            loss += losses.detach().sum()
        if plan.noise:  # the size of the batch and the loss are secrets too
            noise = torch.special.ndtri(torch.from_numpy(secret_uniform(len(total))))
            total = (total.cpu().double() + plan.noise.multiplier * plan.clip * noise).to(total)
            loss = torch.zeros_like(loss)
        total /= item.expected if plan.noise else len(step)
        for weight, gradient in zip(weights, total.split([weight.numel() for weight in weights]), strict=True):
            weight.grad = gradient.view_as(weight)
        return loss

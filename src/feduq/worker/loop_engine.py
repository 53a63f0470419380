"""The reference engine: one worker after another, in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from feduq.errors import FeduqError, cause
from feduq.federation.protocol import LocalTraining
from feduq.models.lora import rate_shares
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import seeded
from feduq.worker.augmentation import augmented
from feduq.worker.engine import Loss, UserCode, Welford, WorkItem, WorkResult, row_losses
from feduq.worker.local_optimizers import FusedOptimizer, LocalOptimizer, UserOptimizer

_RESULT_VALUES = 2**18  # of weights that are handed on together, since each result has a cost of its own


class LoopEngine:
    """Trains one work item at a time. It takes any model, loss and optimiser."""

    def __init__(
        self, network: Network, encoded: EncodedRows, user_code: UserCode, module: nn.Module | None = None
    ) -> None:
        """`module` is a copy of the network's to train, in place of that one itself."""
        self._network, self._encoded, self._user_code = network, encoded, user_code
        self._module = network.module if module is None else module
        self._weights = network.layout.learnt_weights(self._module)
        self._rates = rate_shares(self._module, self._weights)

    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        size = max(1, _RESULT_VALUES // self._network.layout.floats[-1].span.stop)
        for start in range(0, len(items), size):
            results = []
            self._module.train()
            with seeded(0, device=self._network.device) as reseed:
                for item in items[start : start + size]:
                    reseed(item.seed)
                    results.append(self.train(item, plan))
            yield WorkResult.join(results)

    def train(self, item: WorkItem, plan: LocalTraining) -> WorkResult:
        """Train one work item, with the global generators as they are."""
        try:
            with torch.enable_grad():
                return self._train(item, plan)
        except FeduqError:
            raise
        except Exception as error:
            raise FeduqError(f"Training failed at {item.assignment.worker} ({cause(error)}).") from error

    def _train(self, item: WorkItem, plan: LocalTraining) -> WorkResult:
        layout, module, device = self._network.layout, self._module, self._network.device
        layout.write(module, item.start)
        anchors = [entry.view(item.start) for entry in layout.learnt] if plan.proximal else []
        optimizer, losses = self._optimizer(plan, item), self._losses(plan)
        moments = Welford(item.start.floats[None, : layout.trainable]) if plan.moments else None
        total = torch.zeros(1, device=device)
        moves = item.moves() if plan.augment else None
        autocast = torch.autocast(device.type, torch.bfloat16) if plan.precision == "bfloat16" else nullcontext()

        def losses_of(batch: range) -> Tensor:
            x, y = self._encoded.batch(item.rows[batch.start : batch.stop])
            x = x if moves is None else augmented(x, moves[batch.start : batch.stop], plan.augment)
            with autocast:
                outputs = module(x)
            if not isinstance(outputs, Tensor):
                raise FeduqError(f"In training the model must return logits alone, not {type(outputs).__name__}.")
            return losses(outputs.float() if outputs.ndim == 2 else outputs.float().reshape(len(y), -1), y)

        for low, high in pairwise([0, *np.cumsum(item.batch_sizes).tolist()]):
            gradients = self._backward(range(low, high), losses_of, total, item, plan)
            for at, (weight, anchor) in enumerate(zip(self._weights, anchors, strict=False)):
                if (gradient := gradients[at]) is not None:
                    gradients[at] = gradient.to_dense().add(weight.detach() - anchor, alpha=plan.proximal)
            optimizer.step(gradients)
            if moments:
                moments.add(layout.read(module).floats[None, : layout.trainable])
        state = self._state(item)[None]
        if moments:
            state.floats[:, : layout.trainable] = moments.mean
        kept = [optimizer.momentum()] if plan.keep_momentum else []
        return WorkResult([item], total / max(1, len(item.rows)), state, moments.variance if moments else None, kept)

    def _losses(self, plan: LocalTraining) -> Loss:
        return row_losses(self._user_code.loss, plan, self._network)

    def _backward(
        self, step: range, losses_of: Callable[[range], Tensor], total: Tensor, item: WorkItem, plan: LocalTraining
    ) -> list[Tensor | None]:
        """Return each weight's gradient for the batch `step` of the item's rows, and add its losses to `total`."""
        for weight in self._weights:
            weight.grad = None
        losses = losses_of(step)
        losses.backward(torch.full_like(losses, 1 / len(step)))  # that of their mean, with one kernel less each way
        total.add_(losses.detach().sum())
        return [weight.grad for weight in self._weights]

    def _state(self, item: WorkItem) -> State:
        """Return the state that the worker reports after its steps."""
        return self._network.layout.read(self._module)

    def _optimizer(self, plan: LocalTraining, item: WorkItem) -> LocalOptimizer:
        if self._user_code.optimizer:
            return UserOptimizer(self._user_code.optimizer, self._weights, plan, item.momentum)
        return FusedOptimizer(self._weights, self._rates, plan, item.momentum)

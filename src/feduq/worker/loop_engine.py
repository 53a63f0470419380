"""The reference engine: one worker after another, in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feduq.errors import FeduqError, cause
from feduq.federation.protocol import LocalTraining
from feduq.models.network import Network
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import seeded
from feduq.worker.augmentation import augmented
from feduq.worker.engine import Loss, Momentum, UserCode, WorkItem, WorkResult, row_losses
from feduq.worker.running_moments import Welford


class LoopEngine:
    """Trains one work item at a time with a torch optimiser. It takes any model, loss and optimiser."""

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        self._network, self._encoded, self._user_code = network, encoded, user_code
        self._module = network.module

    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        for item in items:
            try:
                with seeded(item.seed, device=self._network.device), torch.enable_grad():
                    result = self._train(item, plan)
            except FeduqError:
                raise
            except Exception as error:
                raise FeduqError(f"Training failed at {item.assignment.worker} ({cause(error)}).") from error
            yield result

    def _train(self, item: WorkItem, plan: LocalTraining) -> WorkResult:
        network, layout = self._network, self._network.layout
        module = self._module.train()
        layout.write(module, item.start)
        weights = layout.learnt_weights(module)
        anchors = [entry.view(item.start) for entry in layout.learnt] if plan.proximal else []
        optimizer = self._optimizer(weights, plan, item)
        losses = self._losses(plan)
        moments = Welford(item.start.floats[None, : layout.trainable]) if plan.moments else None
        total = torch.zeros(1, device=network.device)
        moves = item.moves() if plan.augment else None

        def losses_of(batch: range) -> Tensor:
            x, y = self._encoded.batch(item.rows[batch.start : batch.stop])
            x = x if moves is None else augmented(x, moves[batch.start : batch.stop], plan.augment)
            with torch.autocast(network.device.type, torch.bfloat16, enabled=plan.precision == "bfloat16"):
                outputs = module(x)
            if not isinstance(outputs, Tensor):
                raise FeduqError(f"In training the model must return logits alone, not {type(outputs).__name__}.")
            return losses(outputs.float().reshape(len(y), -1), y)

        for low, high in pairwise([0, *np.cumsum(item.batch_sizes).tolist()]):
            optimizer.zero_grad()
            total += self._backward(range(low, high), losses_of, item, plan)
            for weight in weights:
                # Momentum and weight decay need dense gradients. The user's own optimiser may need sparse ones.
                if weight.grad is not None and weight.grad.is_sparse and not self._user_code.optimizer:
                    weight.grad = weight.grad.to_dense()
            for weight, anchor in zip(weights, anchors, strict=False):
                if weight.grad is not None:
                    weight.grad.add_(weight.detach() - anchor, alpha=plan.proximal)
            optimizer.step()
            if moments:
                moments.add(layout.read(module).floats[None, : layout.trainable])
        state = layout.read(module)[None]
        if moments:
            state.floats[:, : layout.trainable] = moments.mean
        kept = [_flat(optimizer.state_dict()["state"])] if plan.keep_momentum else []
        return WorkResult([item], total / max(1, len(item.rows)), state, moments.variance if moments else None, kept)

    def _losses(self, plan: LocalTraining) -> Loss:
        return row_losses(self._user_code.loss, plan, self._network)

    def _backward(
        self, step: range, losses_of: Callable[[range], Tensor], item: WorkItem, plan: LocalTraining
    ) -> Tensor:
        """Set the gradients for one batch, and return the sum of its losses. `step` indexes the work item's rows."""
        loss = losses_of(step).mean()
        loss.backward()
        return loss.detach() * len(step)

    def _optimizer(self, weights: list[nn.Parameter], plan: LocalTraining, item: WorkItem) -> torch.optim.Optimizer:
        if self._user_code.optimizer:
            optimizer = self._user_code.optimizer(weights)
        elif plan.optimizer == "adamw":
            optimizer = torch.optim.AdamW(weights, plan.lr, (plan.momentum, 0.999), weight_decay=plan.weight_decay)
        else:
            optimizer = torch.optim.SGD(weights, plan.lr, plan.momentum, weight_decay=plan.weight_decay)
        if item.momentum is not None:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": _nested(item.momentum)})
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * plan.lr_factor
        return optimizer


def _flat(state: dict[int, dict[str, Any]]) -> Momentum:
    """Flatten an optimiser's state into tensors by name.

    The user's own optimiser may count its steps in plain numbers, whose names are marked with a #.
    """
    flat = {}
    for weight, slots in state.items():
        for name, value in slots.items():
            if isinstance(value, torch.Tensor):
                flat[f"{weight}.{name}"] = value
            elif isinstance(value, int | float):
                flat[f"{weight}.{name}#"] = torch.from_numpy(np.array(value))
            elif value is not None:
                raise FeduqError(f'keep_momentum keeps tensors and numbers, but the optimiser\'s "{name}" is neither.')
    return flat


def _nested(flat: Momentum) -> dict[int, dict[str, Any]]:
    """Rebuild the optimiser's state that `_flat` flattened."""
    state: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        weight, _, name = key.partition(".")
        state.setdefault(int(weight), {})[name.removesuffix("#")] = value.item() if "#" in name else value.clone()
    return state

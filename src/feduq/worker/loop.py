"""The reference engine: one worker after another, in plain PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feduq.errors import FeduqError, cause
from feduq.federation.protocol import Plan
from feduq.federation.sums import Welford
from feduq.models.network import Network
from feduq.seeds import seeded
from feduq.worker.augment import augmented
from feduq.worker.pool import Pool
from feduq.worker.tasks import Extensions, Loss, Momentum, Outcome, Task, row_losses


class Loop:
    def __init__(self, network: Network, pool: Pool, extensions: Extensions) -> None:
        self._network, self._pool, self._extensions = network, pool, extensions
        self._module = network.module

    def run(self, tasks: Sequence[Task], plan: Plan) -> Iterator[Outcome]:
        for task in tasks:
            try:
                with seeded(task.seed, device=self._network.device), torch.enable_grad():
                    outcome = self._train(task, plan)
            except FeduqError:
                raise
            except Exception as error:
                raise FeduqError(f"Training failed at {task.job.worker} ({cause(error)}).") from error
            yield outcome

    def _train(self, task: Task, plan: Plan) -> Outcome:
        network, layout = self._network, self._network.layout
        module = self._module.train()
        layout.write(module, task.start)
        weights = [module.get_parameter(entry.name) for entry in layout.learnt]
        anchors = [entry.view(task.start) for entry in layout.learnt] if plan.proximal else []
        optimizer = self._optimizer(weights, plan, task)
        losses = self._losses(plan)
        moments = Welford(task.start.floats[None, : layout.trainable]) if plan.moments else None
        total = torch.zeros(1, device=network.device)
        moves = task.moves() if plan.augment else None

        def losses_of(stretch: range) -> Tensor:
            x, y = self._pool.batch(task.rows[stretch.start : stretch.stop])
            x = x if moves is None else augmented(x, moves[stretch.start : stretch.stop], plan.augment)
            with torch.autocast(network.device.type, torch.bfloat16, enabled=plan.precision == "bfloat16"):
                outputs = module(x)
            if not isinstance(outputs, Tensor):
                raise FeduqError(f"In training the model must return logits alone, not {type(outputs).__name__}.")
            return losses(outputs.float().reshape(len(y), -1), y)

        for low, high in pairwise([0, *np.cumsum(task.sizes).tolist()]):
            optimizer.zero_grad()
            total += self._backward(range(low, high), losses_of, task, plan)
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
        return Outcome([task], total / max(1, len(task.rows)), state, moments.variance if moments else None, kept)

    def _losses(self, plan: Plan) -> Loss:
        return row_losses(self._extensions.loss, plan, self._network.device)

    def _backward(self, step: range, losses_of: Callable[[range], Tensor], task: Task, plan: Plan) -> Tensor:
        """Set the gradients from that stretch of the task's rows, and give the sum of its losses."""
        loss = losses_of(step).mean()
        loss.backward()
        return loss.detach() * len(step)

    def _optimizer(self, weights: list[nn.Parameter], plan: Plan, task: Task) -> torch.optim.Optimizer:
        if self._extensions.optimizer:
            optimizer = self._extensions.optimizer(weights)
        elif plan.optimizer == "adamw":
            optimizer = torch.optim.AdamW(weights, plan.lr, (plan.momentum, 0.999), weight_decay=plan.weight_decay)
        else:
            optimizer = torch.optim.SGD(weights, plan.lr, plan.momentum, weight_decay=plan.weight_decay)
        if task.momentum is not None:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": _nested(task.momentum)})
        for group in optimizer.param_groups:
            group["lr"] = group["lr"] * plan.lr_factor
        return optimizer


def _flat(state: dict[int, dict[str, Any]]) -> Momentum:
    """The user's own optimiser may count its steps in plain numbers, which get a mark."""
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
    state: dict[int, dict[str, Any]] = {}
    for key, value in flat.items():
        weight, _, name = key.partition(".")
        state.setdefault(int(weight), {})[name.removesuffix("#")] = value.item() if "#" in name else value.clone()
    return state

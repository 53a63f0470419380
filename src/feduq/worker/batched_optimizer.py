"""SGD and AdamW for a whole chunk of workers at once, in torch's fused kernels."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from feduq.federation.protocol import LocalTraining
from feduq.models.weight_layout import Layout, State
from feduq.worker.engine import Momentum, WorkItem
from feduq.worker.fused_updates import adamw_step, sgd_step

# The order in memory that the kernels read and write without copying: linear weights transposed, and
# convolutions channels-last. By number of dimensions, the workers' included.
_ORDER = {3: (0, 2, 1), 5: (0, 1, 3, 4, 2)}
_BACK = {3: (0, 2, 1), 5: (0, 1, 4, 2, 3)}


class BatchedOptimizer:
    """Holds the weights and the optimiser's state of a chunk of workers, with each tensor as [workers, ...].

    A step moves only the active workers, which are the first of the chunk. `state` holds their tensors, for each
    of the layout's entries. The trainable ones come first, in their order in memory.
    """

    def __init__(self, layout: Layout, items: Sequence[WorkItem], plan: LocalTraining) -> None:
        self._layout, self._plan = layout, plan
        starts, kept = [item.start for item in items], [item.momentum for item in items]
        workers, distinct = len(starts), {id(start): start for start in starts}  # many workers share a member's
        views = layout.views(starts[0][None] if len(distinct) == 1 else State.stack(list(distinct.values())))
        numbers = {key: number for number, key in enumerate(distinct)}
        places = torch.tensor([numbers[id(start)] for start in starts], device=starts[0].floats.device)

        def spread(tensor: Tensor) -> Tensor:
            return tensor.contiguous().index_select(0, places)

        def frozen(tensor: Tensor) -> Tensor:
            """Weights that all share are a view, and are never copied."""
            shared = len(tensor) == 1 or not tensor.stride(0)
            return tensor[:1].expand(workers, *tensor.shape[1:]) if shared else spread(tensor)

        self._weights = [spread(in_memory_order(views.pop(entry.name))) for entry in layout.learnt]
        self._others = {
            name: (frozen if layout.entries[name].part == "frozen" else spread)(view) for name, view in views.items()
        }
        self._anchors = [weight.clone() for weight in self._weights] if plan.proximal else []
        # SGD's first step writes its momentum, which saves a pass of zeros and one of reading them.
        self._blank = plan.optimizer == "sgd" and plan.momentum > 0 and not plan.keep_momentum
        self._slots = [[torch.empty_like(w) for w in self._weights]] if self._blank else self._restore(kept)
        self._steps_before = [momentum["steps"].tolist() if momentum else [0] * len(self._weights) for momentum in kept]
        self._steps: list[list[int]] = [[]] * workers  # this round's, written as a worker finishes
        self._taken = [0] * len(self._weights)
        self._active, self._front, self._front_slots = workers, self._weights, self._slots
        self.state = self._weights + list(self._others.values())

    def narrow(self, workers: int) -> None:
        """Let only the first `workers` of the chunk take steps from now on."""
        if workers == self._active:
            return
        self._steps[workers : self._active] = [list(self._taken)] * (self._active - workers)
        self._active = workers
        self._front = [weight[:workers] for weight in self._weights]
        self._front_slots = [[slot[:workers] for slot in slots] for slots in self._slots]
        self.state = self._front + [tensor[:workers] for tensor in self._others.values()]

    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """Update the active workers' weights, given the gradient of each, in its order in memory.

        As torch's optimisers do, it leaves a weight without a gradient alone.
        """
        plan = self._plan
        grads = {i: g for i, g in enumerate(gradients) if g is not None}
        for i in grads:
            self._taken[i] += 1
            if plan.proximal:
                grads[i] = grads[i].add(self._front[i] - self._anchors[i][: self._active], alpha=plan.proximal)
        first, self._blank = self._blank, False
        if first:
            for i in set(range(len(gradients))) - grads.keys():
                self._slots[0][i].zero_()
        if plan.optimizer == "adamw":
            self._adamw(grads)
            return
        momenta = [self._front_slots[0][i] for i in grads] if self._slots else []
        sgd_step(plan, [self._front[i] for i in grads], list(grads.values()), momenta, first=first)

    def trainable(self) -> Tensor:
        """Return the current trainable weights as a matrix [active workers, trainable]."""
        return torch.cat([in_module_order(weight).reshape(self._active, -1) for weight in self._front], 1)

    def finish(self) -> tuple[State, list[Momentum]]:
        """Return the trained states [workers], and each worker's momentum if the plan keeps it."""
        self._steps[: self._active] = [self._taken] * self._active
        layout, workers = self._layout, len(self._steps)
        tensors = self._others | {e.name: in_module_order(w) for e, w in zip(layout.learnt, self._weights, strict=True)}
        kept = [
            {"steps": torch.tensor(self._steps_before[place]) + torch.tensor(self._steps[place])}
            | {name: slot[place].clone() for name, slot in _named(self._slots)}
            for place in range(workers if self._plan.keep_momentum else 0)
        ]
        return layout.pack(tensors, (workers,)), kept

    def _restore(self, kept: Sequence[Momentum | None]) -> list[list[Tensor]]:
        """Make the optimiser's slots: a worker's kept momentum where it has any, and zeros elsewhere."""
        count = 2 if self._plan.optimizer == "adamw" else int(self._plan.momentum > 0)
        slots = [[torch.zeros_like(weight) for weight in self._weights] for _ in range(count)]
        for place, momentum in enumerate(kept):
            if momentum is not None:
                for name, slot in _named(slots):
                    slot[place] = momentum[name]
        return slots

    def _adamw(self, grads: dict[int, Tensor]) -> None:
        """Take one step of AdamW.

        The kernel has one step count for a tensor, so neighbours whose counts differ get separate slices.
        """
        plan, start, slices = self._plan, 0, []
        mean, square = self._front_slots
        for before, group in groupby(self._steps_before[: self._active]):
            part = slice(start, start + len(list(group)))
            start = part.stop
            for i, grad in grads.items():
                step = grad.new_full((), before[i] + self._taken[i])
                slices.append((self._front[i][part], grad[part], mean[i][part], square[i][part], step))
        weights, gradients, means, squares, steps = zip(*slices, strict=True)
        adamw_step(plan, weights, gradients, means, squares, steps)


def _named(slots: list[list[Tensor]]) -> list[tuple[str, Tensor]]:
    """Pair each slot with its name in the kept momentum. SGD has one slot for each weight tensor, and AdamW two."""
    return [(f"{kind}.{weight}", slot) for kind, tensors in enumerate(slots) for weight, slot in enumerate(tensors)]


def in_memory_order(tensor: Tensor) -> Tensor:
    """Permute a weight from the module's order of dimensions to its order in memory."""
    return tensor.permute(_ORDER[tensor.ndim]) if tensor.ndim in _ORDER else tensor


def in_module_order(tensor: Tensor) -> Tensor:
    """Permute a weight from its order in memory back to the module's order of dimensions."""
    return tensor.permute(_BACK[tensor.ndim]) if tensor.ndim in _BACK else tensor


def differentiable(layout: Layout, state: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Tensor]]:
    """Return a chunk's `state` by name as the module takes it, and the trainable ones among those, for autograd."""
    leaves = [in_module_order(weight).detach().requires_grad_() for weight in state[: len(layout.learnt)]]
    return dict(zip(layout.entries, (*leaves, *state[len(leaves) :]), strict=True)), leaves

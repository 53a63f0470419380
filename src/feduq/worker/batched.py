"""The fast engine: many workers, of any members, take each step in the same kernels."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import cache, cached_property, partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Index
from feduq.errors import FeduqError, cause
from feduq.federation.protocol import Plan
from feduq.federation.sums import Welford
from feduq.models.network import Network
from feduq.models.stackable import for_training
from feduq.models.stacked import Stacked, Step, quietly
from feduq.seeds import seeded
from feduq.worker.augment import augmented
from feduq.worker.lanes import Lanes, lane_count
from feduq.worker.pool import Pool
from feduq.worker.stack import Stack
from feduq.worker.tasks import Extensions, Outcome, Task, row_losses

# Values, of activations and weights, that the chunks in work may hold. On a CPU, more than the cache holds is slower.
_CPU_VALUES, _OTHER_VALUES = 12 * 2**20, 2**28
_LANE_VALUES = 2**21  # with fewer, a lane would mostly run Python


class Batched:
    def __init__(self, network: Network, pool: Pool, extensions: Extensions) -> None:
        self._network, self._pool, self._loss = network, pool, extensions.loss
        self._lanes = cache(Lanes)
        self._own = threading.local()

    def run(self, tasks: Sequence[Task], plan: Plan) -> Iterator[Outcome]:
        network, stackable = self._network, for_training(self._network)
        # Noise from the shared generator must not make a member's weights depend on which others train with it.
        apart = stackable.noisy and len({task.job.worker for task in tasks}) < len(tasks)
        # Longest first, so that those who still have steps to take are always the front of their chunk.
        tasks = sorted(tasks, key=lambda task: (apart and task.job.member, -len(task.sizes), -len(task.rows)))
        widths = [
            max(task.sizes[:2].tolist(), default=0) for task in tasks
        ]  # two short batches never follow each other
        values = sum(widths) * network.work.values + len(tasks) * 3 * network.layout.trainable
        # Lanes cannot share the global generators, which the user's own loss or Dataset may draw from.
        on_cpu = network.device.type == "cpu"
        parallel = on_cpu and not (stackable.noisy or self._loss or self._pool.streamed)
        lanes = max(1, min(lane_count(), len(tasks), values // _LANE_VALUES)) if parallel else 1
        room = _CPU_VALUES if on_cpu else _OTHER_VALUES
        # Lanes get chunks of one size, and the same number of them.
        size = room if lanes == 1 else values / (lanes * -(-values // room))
        chunks = self._chunks(tasks, widths, size, apart)
        try:
            if parallel:
                with quietly():
                    train = partial(self._train, plan=plan)
                    yield from self._lanes(lanes).map(train, chunks) if lanes > 1 else map(train, chunks)
                return
            for chunk in chunks:
                with seeded(chunk[0].seed, device=network.device), quietly():
                    outcome = self._train(chunk, plan)
                yield outcome
        except FeduqError:
            raise
        except Exception as error:
            raise FeduqError(
                f"Training failed ({cause(error)}). Try the engine loop, which takes any model."
            ) from error

    def _chunks(self, tasks: Sequence[Task], widths: list[int], size: float, apart: bool) -> Iterator[list[Task]]:
        """A chunk ends once it holds `size` values, padding included."""
        pads = for_training(self._network).pads
        values, weights = self._network.work.values, 3 * self._network.layout.trainable
        chunk: list[Task] = []
        widest = 0
        for task, width in zip(tasks, widths, strict=True):
            if chunk and (
                len(chunk) * (widest * values + weights) >= size
                or not (pads or np.array_equal(task.sizes, chunk[0].sizes))
                or (apart and task.job.member != chunk[0].job.member)
            ):
                yield chunk
                chunk, widest = [], 0
            chunk.append(task)
            widest = max(width, widest)
        if chunk:
            yield chunk

    @torch.enable_grad()
    def _train(self, tasks: list[Task], plan: Plan) -> Outcome:
        layout, device = self._network.layout, self._network.device
        if not hasattr(self._own, "stacked"):  # each thread runs a module of its own
            self._own.stacked = Stacked(self._network.copy().train(), layout)
        starts = [task.start for task in tasks]
        stack = Stack(layout, starts, [task.momentum for task in tasks], plan)
        losses = row_losses(self._loss, plan, device)
        noise = _Sources([task.seed for task in tasks]) if device.type == "cpu" else None
        moments = Welford(stack.trainable()) if plan.moments else None
        totals, active = torch.zeros(len(tasks), device=device), len(tasks)
        autocast = torch.autocast(device.type, torch.bfloat16) if plan.precision == "bfloat16" else nullcontext()
        places = np.concatenate([task.rows for task in tasks])
        moves = np.concatenate([task.moves() for task in tasks]) if plan.augment else None
        for rows, real, share, padded in _steps(tasks, device):
            if len(rows) < active:
                stack.narrow(active := len(rows))
            x, y = self._pool.batch(places[rows].ravel())
            x = x if moves is None else augmented(x, moves[rows.ravel()], plan.augment)
            with autocast:
                outputs = self._own.stacked(
                    stack.tensors, x.unflatten(0, rows.shape), Step(real if padded else None, noise)
                )
            loss = losses(outputs.float().reshape(len(y), -1), y).view(rows.shape)
            stack.step(torch.autograd.grad(loss, stack.leaves, share, allow_unused=True))
            totals[:active].add_((loss.detach() * real if padded else loss.detach()).sum(1))
            if moments:
                moments.add(stack.trainable())
        state, kept = stack.finish()
        if moments:
            state.floats[:, : layout.trainable] = moments.mean
        totals /= totals.new_tensor([max(1, len(task.rows)) for task in tasks])
        return Outcome(tasks, totals, state, moments.variance if moments else None, kept)


def _steps(tasks: list[Task], device: torch.device) -> Iterator[tuple[Index, Tensor, Tensor, bool]]:
    """For each step, three [active workers, width]: the places among the tasks' rows, which are real, and each
    one's share of its worker's mean loss; and whether any is padding. A short batch repeats its last row."""
    sizes = np.concatenate([task.sizes for task in tasks])
    if not len(sizes):
        return
    step = np.concatenate([np.arange(len(task.sizes)) for task in tasks])
    order = np.argsort(step, kind="stable")
    firsts, sizes = (np.cumsum(sizes) - sizes)[order, None], sizes[order, None]
    columns = np.arange(sizes.max())
    rows = firsts + np.minimum(columns, sizes - 1)
    real = torch.from_numpy(columns < sizes).to(device, torch.float32)
    share = real / real.sum(1, keepdim=True)
    edges = np.concatenate([[0], np.cumsum(np.bincount(step))])
    widths, least = (end.reduceat(sizes[:, 0], edges[:-1]).tolist() for end in (np.maximum, np.minimum))
    for (low, high), width, shortest in zip(pairwise(edges.tolist()), widths, least, strict=True):
        yield rows[low:high, :width], real[low:high, :width], share[low:high, :width], shortest < width


class _Sources:
    """Each worker's random bits, made only if the model asks for them."""

    def __init__(self, seeds: list[int]) -> None:
        self._seeds = seeds

    @cached_property
    def _sources(self) -> list[np.random.PCG64]:
        return [np.random.PCG64(seed) for seed in self._seeds]

    def __iter__(self) -> Iterator[np.random.PCG64]:
        return iter(self._sources)

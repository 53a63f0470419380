"""The fast engine: many workers, of any members, take each step in the same kernels."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial

import numpy as np
from torch import Tensor

from feduq.errors import FeduqError, cause
from feduq.federation.protocol import LocalTraining
from feduq.models.fixed_dropout import DropoutStreams
from feduq.models.network import Network
from feduq.models.vmap_check import for_training
from feduq.models.vmap_forward import quietly
from feduq.schema.encoded_rows import EncodedRows
from feduq.seeds import seeded
from feduq.thread_pool import ThreadPool, thread_count
from feduq.worker.batched_optimizer import BatchedOptimizer
from feduq.worker.batched_step import BatchedStep
from feduq.worker.engine import UserCode, Welford, WorkItem, WorkResult, row_losses
from feduq.worker.replay import Draw
from feduq.worker.step_batches import Batch, StepBatches

# Values, of activations and weights, that the chunks in work may hold. On a CPU, more than the cache holds is slower.
_CPU_VALUES, _OTHER_VALUES = 12 * 2**20, 2**28
_THREAD_VALUES = 2**21  # with fewer, a thread would mostly run Python

# From the dropout masks, the chunk's tensors and a batch to each row's loss and each trainable weight's gradient.
ChunkStep = Callable[[Draw, Sequence[Tensor], Batch], tuple[Tensor, Sequence[Tensor | None]]]


class BatchedEngine:
    """Trains work items in chunks, each chunk as one stack of networks under vmap.

    On a CPU, several chunks may train side by side in threads.
    """

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        self._network, self._encoded, self._user_code = network, encoded, user_code
        self._thread_pool = cache(ThreadPool)
        self._own = threading.local()

    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        network, stackable = self._network, for_training(self._network)
        # Noise from the shared generator must not make a member's weights depend on which others train with it.
        apart = stackable.noisy and len({item.assignment.worker for item in items}) < len(items)
        # Longest first, so that those who still have steps to take are always the front of their chunk.
        items = sorted(items, key=lambda item: (apart and item.assignment.member, -len(item.batch_sizes), -_rows(item)))
        widths = list(map(_width, items))
        values = sum(widths) * network.work.values + len(items) * 3 * network.layout.trainable
        # Threads cannot share the global generators, which the user's own loss or Dataset may draw from.
        on_cpu = network.device.type == "cpu"
        parallel = on_cpu and network.pure and not (stackable.noisy or self._user_code.loss or self._encoded.streamed)
        threads = max(1, min(thread_count(), len(items), values // _THREAD_VALUES)) if parallel else 1
        room = _CPU_VALUES if on_cpu else _OTHER_VALUES
        # Threads get chunks of one size, and the same number of them.
        size = room if threads == 1 else values / (threads * -(-values // room))
        chunks = self._chunks(items, widths, size, apart)
        try:
            if parallel:
                with quietly():
                    train = partial(self._train, plan=plan)
                    yield from self._thread_pool(threads).map(train, chunks) if threads > 1 else map(train, chunks)
                return
            for chunk in chunks:
                with seeded(chunk[0].seed, device=network.device), quietly():
                    result = self._train(chunk, plan)
                yield result
        except FeduqError:
            raise
        except Exception as error:
            raise FeduqError(
                f"Training failed ({cause(error)}). Try the engine loop, which takes any model."
            ) from error

    def _chunks(
        self, items: Sequence[WorkItem], widths: list[int], size: float, apart: bool
    ) -> Iterator[list[WorkItem]]:
        """Group neighbouring work items into chunks. A chunk ends once it holds `size` values, padding included.

        `widths` is the rows in each item's largest batch. With `apart`, a chunk holds one member only.
        """
        pads = for_training(self._network).pads
        values, weights = self._network.work.values, 3 * self._network.layout.trainable
        chunk: list[WorkItem] = []
        widest = 0
        for item, width in zip(items, widths, strict=True):
            if chunk and (
                len(chunk) * (widest * values + weights) >= size
                or not (pads or np.array_equal(item.batch_sizes, chunk[0].batch_sizes))
                or (apart and item.assignment.member != chunk[0].assignment.member)
            ):
                yield chunk
                chunk, widest = [], 0
            chunk.append(item)
            widest = max(width, widest)
        if chunk:
            yield chunk

    def _train(self, items: list[WorkItem], plan: LocalTraining) -> WorkResult:
        """Take all steps of one chunk, whose items are in falling order of their number of steps."""
        layout, batches = self._network.layout, StepBatches(items, self._network, self._encoded, plan.augment)
        step, stack = self._step(items, plan), BatchedOptimizer(layout, items, plan)
        masks = DropoutStreams([item.seed for item in items])
        moments = Welford(stack.trainable()) if plan.moments else None
        losses = []
        for batch in batches:
            stack.narrow(batch.workers)
            loss, gradients = step(masks, stack.state, batch)
            stack.step(gradients)
            losses.append(loss)
            if moments:
                moments.add(stack.trainable())
        state, kept = stack.finish()
        if moments:
            state.floats[:, : layout.trainable] = moments.mean
        return WorkResult(items, batches.mean_losses(losses), state, moments.variance if moments else None, kept)

    def _step(self, items: Sequence[WorkItem], plan: LocalTraining) -> ChunkStep:
        """Return this thread's own step for the plan, since a module can run only one pass at a time."""
        network, own, key = self._network, self._user_code, (plan.precision, plan.class_weights)
        if getattr(self._own, "key", None) != key:
            # A replay runs no Python, so it would miss what the user's loss or hook changes as training goes on.
            replay = network.device.type == "cpu" and network.pure and not (own.loss or own.hooks_rounds)
            losses = row_losses(own.loss or network.schema.task.bulk_loss, plan, network)
            self._own.step = BatchedStep(network, losses, plan.precision, replay)
            self._own.key = key
        return self._own.step


def _rows(item: WorkItem) -> float:
    """Return a measure of an item's rows. The replies follow the chunks, so a private item's must tell no secret."""
    return item.expected or len(item.rows)


def _width(item: WorkItem) -> int:
    """Return the rows in an item's largest batch, or in a private item's average one.

    Two short batches never follow each other, so the first two steps show the widest.
    """
    return math.ceil(item.expected) or max(item.batch_sizes[:2].tolist(), default=0)

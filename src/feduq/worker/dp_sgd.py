"""DP-SGD (Abadi et al.): the loop engine, with each row's gradient clipped, and noise on their sum."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from queue import SimpleQueue

import torch
from torch import Tensor

from feduq.federation.protocol import LocalTraining
from feduq.models.network import Network
from feduq.models.weight_layout import State
from feduq.schema.encoded_rows import EncodedRows
from feduq.secret_random import add_secret_noise
from feduq.seeds import seeded
from feduq.thread_pool import ThreadPool, thread_count
from feduq.worker.engine import Loss, UserCode, WorkItem, WorkResult
from feduq.worker.layer_gradients import LayerGradients
from feduq.worker.loop_engine import LoopEngine
from feduq.worker.per_sample_gradients import paddings, row_gradients
from feduq.worker.row_gradients import clipped_sum

_VALUES = 2**22  # of the rows' gradients and activations at a time
_THREAD_PRODUCTS = 2**23  # in a step; with fewer, a thread would mostly run Python


class DpSgdEngine:
    """Trains work items with clipped gradients. With noise, on a CPU, several train side by side in threads.

    No seed repeats a run with noise, so its threads may share the global generators.
    """

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        self._network, self._new_loop = network, partial(ClippingLoop, network, encoded, user_code)
        self._loops, self._thread_pool = [self._new_loop()], cache(ThreadPool)
        # The user's own code is not expected to bear threads, and Opacus's hooks change the filters of warnings.
        plain = self._loops[0].from_layers and not (user_code.loss or user_code.optimizer or encoded.streamed)
        self._parallel = plain and network.pure and network.device.type == "cpu"

    def run(self, items: Sequence[WorkItem], plan: LocalTraining) -> Iterator[WorkResult]:
        large = plan.batch_size * self._network.work.products >= _THREAD_PRODUCTS
        threads = min(thread_count(), len(items)) if self._parallel and plan.noise and large else 1
        if threads <= 1:
            yield from self._loops[0].run(items, plan)
            return
        self._loops += [self._new_loop() for _ in range(threads - len(self._loops))]
        idle: SimpleQueue[ClippingLoop] = SimpleQueue()
        for loop in self._loops:
            idle.put(loop)

        def train(item: WorkItem) -> WorkResult:
            loop = idle.get()
            try:
                return loop.train(item, plan)
            finally:
                idle.put(loop)

        with seeded(secrets.randbits(63)):
            # The order of the replies shows, and so it must not follow the secret sizes of the samples.
            yield from self._thread_pool(threads).map(train, sorted(items, key=lambda item: -item.expected))


class ClippingLoop(LoopEngine):
    """A loop engine that clips each row's gradient to `plan.clip`, and adds noise if the plan has `noise`."""

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        self._gradients = row_gradients(network)
        super().__init__(network, encoded, user_code, self._gradients.module)
        self._paddings = paddings(self._module, self._weights)
        self.from_layers, stored = isinstance(self._gradients, LayerGradients), network.layout.trainable
        if self.from_layers and network.work.products <= stored:
            stored = 0  # each weight is used once for a row, so the layers are linear and store no gradients
        self._rows_at_once = max(8, _VALUES // (stored + network.work.values))

    def _state(self, item: WorkItem) -> State:
        """Return the trained weights. Only the optimiser's steps have noise, so nothing else of the module leaves."""
        learnt = [weight.detach().flatten() for weight in self._weights]
        return State(torch.cat([*learnt, item.start.floats[self._network.layout.trainable :]]), item.start.integers)

    def _losses(self, plan: LocalTraining) -> Loss:
        return self._network.schema.task.ignoring_unknown(super()._losses(plan))

    def _backward(
        self, step: range, losses_of: Callable[[range], Tensor], total: Tensor, item: WorkItem, plan: LocalTraining
    ) -> list[Tensor | None]:
        assert plan.clip is not None
        sums = None
        for start in step[:: self._rows_at_once]:
            losses = losses_of(range(start, min(start + self._rows_at_once, step.stop)))
            part = clipped_sum(self._gradients(losses), plan.clip)
            sums = part if sums is None else sums.add_(part)
            if not plan.noise:  # with it, the loss and the size of the batch are secrets too
                total += losses.detach().sum()
        if sums is None:
            sums = total.new_zeros(self._network.layout.trainable)
        if plan.noise:
            add_secret_noise(sums, plan.noise.multiplier * plan.clip)
        parts = sums.div_(item.expected if plan.noise else len(step)).split([own.numel() for own in self._weights])
        for place, entry in self._paddings:  # no row moves them, so they hold noise alone
            parts[place].view(self._weights[place].shape)[entry] = 0
        return [part.view(weight.shape) for weight, part in zip(self._weights, parts, strict=True)]

"""DP-SGD on the batched engine, for networks whose trainable weights are all in linear layers.

As in `layer_gradients`, a row's gradient is an outer product that is never stored. Here many workers' rows are clipped
in the same kernels.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from feduq.errors import Refusal
from feduq.federation.protocol import LocalTraining
from feduq.models.fixed_dropout import DropoutStreams
from feduq.models.network import Network
from feduq.models.vmap_check import for_training
from feduq.models.vmap_forward import Stacked, Step, quietly
from feduq.models.weight_layout import State
from feduq.schema.encoded_rows import EncodedRows
from feduq.secret_random import add_secret_noise
from feduq.seeds import seeded
from feduq.worker.batched_engine import BatchedEngine, ChunkStep
from feduq.worker.batched_optimizer import differentiable, in_memory_order
from feduq.worker.engine import Loss, UserCode, WorkItem, WorkResult, row_losses
from feduq.worker.layer_gradients import LayerGradients, learning_layers
from feduq.worker.per_sample_gradients import PerSampleGradients, row_gradients
from feduq.worker.replay import Draw
from feduq.worker.row_gradients import squared_norms, without_in_place
from feduq.worker.step_batches import Batch


class BatchedDpSgdEngine(BatchedEngine):
    """A batched engine that clips each row's gradient to `plan.clip`, and adds noise if the plan has `noise`."""

    def __init__(self, network: Network, encoded: EncodedRows, user_code: UserCode) -> None:
        # A real site does not rely on the coordinator's trial.
        if obstacle := clipping_obstacle(network, row_gradients(network)):
            raise Refusal(f"The batched engine cannot be used: {obstacle}.")
        super().__init__(network, encoded, user_code)

    def _train(self, items: list[WorkItem], plan: LocalTraining) -> WorkResult:
        """Only the optimiser's steps have noise, so nothing else of the module leaves."""
        result, trainable = super()._train(items, plan), self._network.layout.trainable
        for place, item in enumerate(items):
            result.state.floats[place, trainable:] = item.start.floats[trainable:]
            result.state.integers[place] = item.start.integers
        if plan.noise:
            result.loss.zero_()
        return result

    def _step(self, items: Sequence[WorkItem], plan: LocalTraining) -> ChunkStep:
        network, clip = self._network, plan.clip
        assert clip is not None
        if not hasattr(self._own, "sums"):
            self._own.sums = ClippedSums(network)
        clipped, expected = self._own.sums, torch.tensor([item.expected for item in items], device=network.device)
        losses = network.schema.task.ignoring_unknown(row_losses(self._user_code.loss, plan, network))

        def step(masks: Draw, state: Sequence[Tensor], batch: Batch) -> tuple[Tensor, Sequence[Tensor | None]]:
            loss, sums = clipped(masks, state, batch, losses, clip)
            rows = expected if plan.noise else (batch.share > 0).view(batch.workers, -1).sum(1)
            for own in sums:
                if plan.noise:
                    add_secret_noise(own, plan.noise.multiplier * clip)
                own.view(batch.workers, -1).div_(rows[: batch.workers, None])
            return loss, sums

        return step


class ClippedSums:
    """A copy of the network's module that finds each worker's sum of clipped gradients from its layers' calls."""

    def __init__(self, network: Network) -> None:
        module, layout = without_in_place(network.copy().train()), network.layout
        self._stacked, self._layout = Stacked(module, layout), layout
        self._taps: list[Tensor] = []  # each call's input and output
        self._called: list[tuple[int | None, int | None]] = []  # the places of its weight and bias, if they learn
        places = {id(weight): place for place, weight in enumerate(layout.learnt_weights(module))}
        for layer in learning_layers(module):
            own = places.get(id(layer.weight)), places.get(id(layer.bias))
            layer.register_forward_hook(partial(self._record, own), prepend=True)

    def __call__(
        self, masks: Draw, state: Sequence[Tensor], batch: Batch, losses: Loss, clip: float
    ) -> tuple[Tensor, list[Tensor]]:
        """Return each row's loss, and for each trainable weight the workers' sums, laid out as `state` is.

        Padding, and a row whose squared norm is not finite, count as zero.
        """
        loss, inputs, gradients = self._backward(masks, state, batch, losses)
        parts = []
        for (weight, bias), x, gradient in zip(self._called, inputs, gradients, strict=True):
            of_bias = squared_norms(gradient)
            parts += [] if weight is None else [of_bias * squared_norms(x)]
            parts += [] if bias is None else [of_bias]
        norms = torch.stack(parts).sum(0).sqrt_()
        sound = norms.isfinite()
        if not sound.all():
            inputs, gradients = ([own.where(sound[..., None], 0) for own in kind] for kind in (inputs, gradients))
        factors = (clip / norms.clamp(min=clip)).where(sound & (batch.share > 0).view(norms.shape), 0)
        sums: dict[int, Tensor] = {}
        for (weight, bias), x, gradient in zip(self._called, inputs, gradients, strict=True):
            scaled = gradient * factors[..., None]
            if weight is not None:
                sums[weight] = x.mT @ scaled
            if bias is not None:
                sums[bias] = scaled.sum(1)
        weights = state[: len(self._layout.learnt)]
        return loss, [sums[at] if at in sums else torch.zeros_like(weight) for at, weight in enumerate(weights)]

    @torch.enable_grad()
    def _backward(
        self, masks: Draw, state: Sequence[Tensor], batch: Batch, losses: Loss
    ) -> tuple[Tensor, Sequence[Tensor], Sequence[Tensor]]:
        """Return each row's loss, and each call's input and the gradient of its output, [workers, rows, size]."""
        self._taps, self._called = [], []
        tensors, _ = differentiable(self._layout, state)
        x = batch.x.unflatten(0, (batch.workers, -1))
        outputs = self._stacked(tensors, x, Step(masks=masks), self._taps)
        taps, self._taps = self._taps, []
        given, results = taps[::2], taps[1::2]
        if len(set(self._called)) < len(self._called) or any(own.shape[:-1] != x.shape[:2] for own in taps):
            raise ValueError("a layer does not run once on each row")
        loss = losses(outputs.reshape(len(batch.y), -1), batch.y)
        gradients = torch.autograd.grad(loss.sum(), results, materialize_grads=True)
        return loss.detach(), [own.detach() for own in given], gradients

    def _record(
        self, places: tuple[int | None, int | None], _: nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> None:
        self._called.append(places)
        self._taps += [inputs[0], output]


def clipping_obstacle(network: Network, gradients: LayerGradients | PerSampleGradients) -> str | None:
    """Return why the network cannot be clipped side by side, or None. `gradients` is what `row_gradients` gave."""
    linear = all(type(layer) is nn.Linear for layer in learning_layers(network.module))
    if not (linear and isinstance(gradients, LayerGradients)):
        return "only a plain model of linear layers is clipped side by side"
    if not network.pure:
        return "the model's code may keep state of its own, and so is not clipped side by side"
    if (stackable := for_training(network)).obstacle or not stackable.pads:
        return stackable.obstacle or "the model's batches cannot be padded"
    layout, x = network.layout, network.example(6)
    state = layout.views(State.stack([network.sample_state] * 2))
    tensors = [in_memory_order(own) if at < len(layout.learnt) else own for at, own in enumerate(state.values())]
    ones = torch.ones(6, device=x.device)
    batch = Batch(2, x, ones, ones, None)
    try:
        with seeded(0, device=network.device), quietly():
            ClippedSums(network)(DropoutStreams([0, 1]), tensors, batch, lambda outputs, _: outputs[:, 0], 1.0)
    except (RuntimeError, ValueError):
        return "only layers that run once on each row are clipped side by side"
    return None

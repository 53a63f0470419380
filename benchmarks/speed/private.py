"""Seconds for a private round of 20 workers: feduq, and each of Opacus's modes in a loop over the workers.

Usage: python benchmarks/speed/private.py [mlp] [cnn] [--passes 3]
The rows are random, with MNIST's size and shape. The batches and steps are feduq's defaults for it under epsilon.
Opacus draws its noise from torch's generator, its fastest way, and feduq from a cryptographic one.
"""

import argparse
import statistics
import time
import warnings

import torch
from opacus.grad_sample.utils import wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

import feduq
from feduq.models.architectures import BUILT_IN, ModelSpec

WORKERS, ROWS, SHAPE, CLIP, LR = 20, 3000, (1, 28, 28), 1.0, 0.1
STEPS = {"mlp": (150, 8), "cnn": (300, 2)}  # the batch size, and the steps in a round
ROUNDS = {"mlp": 8, "cnn": 2}  # of feduq that are timed at a go
MODES = ("hooks", "ghost", "ew", "functorch")


def network(name, dropout=0.1):
    module = BUILT_IN[name](ModelSpec(name, (128, 128), 16, dropout, rowwise=True), SHAPE, 10)
    for layer in module.modules():
        layer.inplace = False  # Opacus's hooks need that
    return module


def opacus_steps(module, mode, multiplier, batch):
    """Return a function that takes one step of DP-SGD on a batch, in that mode."""
    clipping = {"max_grad_norm": CLIP} if mode == "ghost" else {}
    model, criterion = (
        wrap_model(module, mode, batch_first=True, loss_reduction="mean", **clipping),
        nn.CrossEntropyLoss(),
    )
    optimizer = (DPOptimizerFastGradientClipping if clipping else DPOptimizer)(
        torch.optim.SGD(module.parameters(), LR, 0.9),
        noise_multiplier=multiplier,
        max_grad_norm=CLIP,
        expected_batch_size=batch,
    )
    if clipping:
        criterion = DPLossFastGradientClipping(model, optimizer, criterion)

    def step(x, y):
        optimizer.zero_grad(set_to_none=True)
        criterion(model(x), y).backward()
        optimizer.step()

    return step


def opacus_round(name, data, mode):
    (batch, steps), module = STEPS[name], network(name)
    step, start = opacus_steps(module, mode, 1.0, batch), {key: own.clone() for key, own in module.state_dict().items()}
    step(data[0][0][:batch], data[0][1][:batch])
    began, sums = time.perf_counter(), {key: torch.zeros_like(own) for key, own in start.items()}
    for x, y in data:
        module.load_state_dict(start)
        for _ in range(steps):
            rows = (torch.rand(len(x)) < batch / len(x)).nonzero()[:, 0]
            step(x[rows], y[rows])
        for key, own in module.state_dict().items():
            sums[key].add_(own, alpha=1 / len(data))
    return time.perf_counter() - began


def feduq_round(name, data):
    """The first round also encodes the rows, so its time is taken off, as Opacus's set-up is left out."""
    (batch, steps), more = STEPS[name], ROUNDS[name]
    private = {"epsilon": 8, "clip": CLIP, "batch_size": batch, "local_steps": steps, "calibration_share": 0}
    fits = (feduq.fit(name, data, rounds=rounds, device="cpu", **private) for rounds in (1, 1 + more))
    one, several = (feduq.evaluate(predictor, data[0])["train_seconds"] for predictor in fits)
    return (several - one) / more


def difference(name, x, y, mode):
    """Return how far feduq's step of clipped gradients is from Opacus's, as a share of its length, without noise."""
    module = network(name, dropout=0)
    start = {key: own.clone() for key, own in module.state_dict().items()}
    one_step = {"rounds": 1, "batch_size": len(x), "lr": LR, "lr_schedule": "constant", "weight_decay": 0}
    alike = [(x, y)] * 2  # two workers, so that the engine is the one that is timed
    ours = feduq.fit(lambda: network(name, 0), alike, clip=CLIP, start_from=start, calibration_share=0, **one_step)
    opacus_steps(module, mode, 0.0, len(x))(x, y)
    before, got, wanted = (
        torch.cat([own[key].flatten() for key in start]) for own in (start, ours.state_dicts()[0], module.state_dict())
    )
    return float((got - wanted).norm() / (wanted - before).norm())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(STEPS))
    parser.add_argument("--passes", type=int, default=5)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.empty(31 * 2**20, dtype=torch.uint8)  # as feduq does, so that Opacus too is spared page faults
    data = [(torch.randn(ROWS, *SHAPE), torch.arange(ROWS) % 10) for _ in range(WORKERS)]
    for name in options.models:
        # A tenth of the workers is enough to find the fastest mode.
        modes = {mode: 10 * opacus_round(name, data[::10], mode) for mode in MODES}
        best = min(modes, key=modes.get)
        pairs = [(opacus_round(name, data, best), feduq_round(name, data)) for _ in range(options.passes)]
        theirs, ours = map(statistics.median, zip(*pairs, strict=True))
        gap = difference(name, data[0][0][:100], data[0][1][:100], best)
        print(name, {mode: round(seconds, 2) for mode, seconds in modes.items()})
        print(f"  Opacus ({best}) {theirs:.3f} s, feduq {ours:.3f} s: {theirs / ours:.2f}×; steps differ by {gap:.0e}")


if __name__ == "__main__":
    main()

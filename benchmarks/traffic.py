"""Traffic on MNIST: dynamic averaging and more workers with the mlp, and the width of the distance with the cnn.

Usage: python benchmarks/traffic.py DATA_FOLDER [PART ...]
The parts are tune, dynamic, hardness, bytes, steps, widths and category.
The folder holds mnist_train.npz, mnist_test.npz and kmnist_test.npz. `tune` is `dynamic` over several thresholds,
on the last 10,000 training rows in place of the test set. `widths` uses only training rows too, and `category` no data.
"""

import math
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

import feduq
from feduq.calibration.mahalanobis import fit_distance
from feduq.calibration.projection import Projection

STEPS, THRESHOLD = 480, 1.0
SAME = {"workers": 20, "lr": 0.05, "keep_momentum": True, "calibration_share": 0}


def read(folder, name):
    with np.load(folder / f"{name}.npz") as file:
        return file["x"], file["y"]


def held_out(folder):
    x, y = read(folder, "mnist_train")
    return (x[:-10_000], y[:-10_000]), (x[-10_000:], y[-10_000:])


def run(train, test, **settings):
    """Accuracy in percent, and megabytes up and down."""
    figures = feduq.evaluate(feduq.fit("mlp", train, **SAME | settings), test)
    return 100 * figures["accuracy"], (figures["bytes_up"] + figures["bytes_down"]) / 1e6


def against_periodic(train, test, thresholds, seeds, **same):
    def show(name, period, **settings):
        runs = [
            run(train, test, rounds=round(STEPS / period), local_steps=period, seed=s, **same, **settings)
            for s in seeds
        ]
        (accuracy, sent), spread = np.mean(runs, 0), np.std(runs, 0, ddof=1)[0]
        print(f"{name}: {accuracy:.2f} ± {spread:.2f}% on {sent:,.0f} MB", flush=True)
        return sent

    every = show("every step", 1)
    for threshold in thresholds:
        period = math.floor(every / show(f"threshold {threshold}", 1, sync_threshold=threshold))
        show(f"every {period} steps", period)  # it sends at least as much


def tune(folder):
    against_periodic(*held_out(folder), (0.3, 1.0, 3.0), range(3))


def dynamic(folder):
    sets = read(folder, "mnist_train"), read(folder, "mnist_test")
    against_periodic(*sets, [THRESHOLD], range(5))
    print("without momentum")
    against_periodic(*sets, [THRESHOLD], range(3), momentum=0, lr=0.4)
    print("Dirichlet 0.3")
    against_periodic(*sets, [3.0], range(3), partition="dirichlet:0.3")


def hardness(folder):
    """10,000 rows of each task, judged on themselves, since only the bytes matter."""
    x, y = (part[:10_000] for part in read(folder, "mnist_train"))
    for name, data in {"1 or not": (x, y == 1), "ten digits": (x, y), "KMNIST": read(folder, "kmnist_test")}.items():
        print(
            f"{name}: {run(data, data, rounds=STEPS, local_steps=1, sync_threshold=THRESHOLD)[1]:,.0f} MB", flush=True
        )


def bytes(folder):
    for workers in (10, 30, 100, 300, 1000):
        sent = run(*held_out(folder), workers=workers, rounds=2, local_steps=1)[1] / 2
        print(f"{workers} workers: {sent:,.2f} MB a round, {sent / workers:.6f} each", flush=True)


def steps(folder):
    """Each worker takes 32 rows a step, and all are averaged after it. The steps are cut by √2 for as long as one of
    three rates reaches 97% on the held-out rows."""
    (train, held), count, rates = held_out(folder), 4000, [0.03, 0.1, 0.2]

    def reach(workers, count):
        settings = SAME | {"workers": workers, "rounds": count, "local_steps": 1, "warmup": 0.1}
        fitted = ((count, rate, feduq.fit("mlp", train, **settings | {"lr": rate})) for rate in rates)
        return next((found for found in fitted if feduq.evaluate(found[2], held)["accuracy"] >= 0.97), None)

    for workers in (1, 3, 10, 30, 100):
        fewest = None
        while found := reach(workers, count):
            fewest, count = found, round(count / 2**0.5)
            rates.sort(key=lambda rate: (rate < fewest[1], abs(rate - fewest[1])))
        if fewest := fewest or reach(workers, round(count * 2**0.5)):
            tested = feduq.evaluate(fewest[2], read(folder, "mnist_test"))["accuracy"]
            print(f"{workers} workers: {fewest[0]} steps at rate {fewest[1]}, {tested:.2%} on the test set", flush=True)
        else:
            print(f"{workers} workers: {round(count * 2**0.5)} steps are too few", flush=True)


def widths(folder):
    """The cnn learns eight digits in the first 25,000 training rows, and the others are sought in the last 8,000."""
    x, y = read(folder, "mnist_train")
    for left_out in ((8, 9), (2, 5)):
        odd = np.isin(y, left_out)
        rows = np.flatnonzero(~odd[:25_000])
        predictor = feduq.fit("cnn", (x[rows], y[rows]), workers=20, calibration_share=0)
        known, new = (torch.from_numpy(predictor.features(own)) for own in (x[rows], x[-8000:]))
        classes = F.one_hot(torch.from_numpy(y[rows]).long()).double()
        for width in (1024, 512, 384, 256, 128):
            vectors, others = (Projection(width).vectors(own, own, 0) for own in (known, new))
            distance = fit_distance(classes.sum(0), classes.T @ vectors, vectors.T @ vectors, 0)
            print(f"without {left_out}, width {width}: {roc_auc_score(odd[-8000:], distance(others)):.4f}", flush=True)


def category(_):
    """A made-up table of ten numbers and a category with 5,000 levels, the k-th of which has a share of about 1/√k."""
    rng, shares = np.random.default_rng(0), np.arange(1, 5001) ** -0.5
    x, codes = rng.standard_normal((54_000, 10)), rng.choice(5000, 54_000, p=shares / shares.sum())
    table = pd.DataFrame(x).add_prefix("x").assign(code=[f"c{code}" for code in codes], y=x[:, 0] + codes % 2 > 0.5)
    fit = feduq.fit  # its first use imports the library
    began = time.perf_counter()
    predictor = fit("mlp", table[:50_000], target="y", categorical="code", workers=10, rounds=1)
    whole = time.perf_counter() - began
    figures = feduq.evaluate(predictor, table[50_000:52_000], {"far": table[52_000:].assign(x5=6.0)})
    print(
        f"{whole - figures['train_seconds']:.1f} s outside the rounds, {figures['calibration_bytes'] / 1e6:.1f} MB, "
        f"a number six deviations out by distance {figures['ood']['far']['distance']['auroc']:.3f}"
    )


if __name__ == "__main__":
    for part in (tune, dynamic, hardness, bytes, steps, widths, category):
        if part.__name__ in sys.argv[2:] or (len(sys.argv) == 2 and part is not tune):
            print(part.__name__)
            part(Path(sys.argv[1]))

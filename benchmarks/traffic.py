"""Traffic on MNIST with the mlp: dynamic averaging, and what more workers cost and gain.

Usage: python benchmarks/traffic.py DATA_FOLDER [tune] [dynamic] [hardness] [bytes] [steps]
The folder holds mnist_train.npz, mnist_test.npz and kmnist_test.npz. `tune` is `dynamic` over several thresholds,
on the last 10,000 training rows in place of the test set.
"""

import math
import sys
from pathlib import Path

import numpy as np

import feduq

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


if __name__ == "__main__":
    for part in (tune, dynamic, hardness, bytes, steps):
        if part.__name__ in sys.argv[2:] or (len(sys.argv) == 2 and part is not tune):
            print(part.__name__)
            part(Path(sys.argv[1]))

"""Default settings on MNIST with 20 workers, and KMNIST as the unfamiliar set.

Usage: python benchmarks/mnist.py DATA_FOLDER [methods] [coverage] [overhead] [bfloat16]
The folder holds mnist_train.npz, mnist_test.npz and kmnist_test.npz.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import feduq

SHOWN = {
    "method": "method",
    "accuracy": "accuracy",
    "ece_uncalibrated": "ECE before",
    "ece": "ECE",
    "ood.kmnist_test.entropy.auroc": "entropy",
    "ood.kmnist_test.variance.auroc": "variance",
    "ood.kmnist_test.distance.auroc": "distance",
    "errors.entropy.auroc": "errors",
    "unfamiliar.kmnist_test": "KMNIST marked",
    "status.unfamiliar.share": "MNIST marked",
    "bytes_up": "bytes up",
    "bytes_down": "bytes down",
    "train_seconds": "seconds",
}


def table(folder, model="auto", **settings):
    files = (folder / f"{name}.npz" for name in ("mnist_train", "mnist_test", "kmnist_test"))
    frame = feduq.compare(model, *files, workers=20, **settings).to_frame()
    return frame.filter(SHOWN).rename(columns=SHOWN).round(4).to_string()


def methods(folder):
    shared = ["global", "mc-dropout", "swag", "swag-rounds", "laplace"]
    return table(folder, methods=[*shared, "global-ensemble", "rotating-ensemble", "pooled"])


def coverage(folder):
    """A fifth of every worker's rows is the test set, so that each worker has its own. The network is the mlp."""
    settings = {"workers": 20, "partition": "dirichlet:0.1", "methods": "global", "repeats": 20}
    runs = feduq.compare("mlp", folder / "mnist_train.npz", **settings).runs
    lines = [f"mean coverage {np.mean([run['coverage'] for run in runs]):.4f}"]
    for key in ("classes", "workers"):
        means = pd.DataFrame([{name: own["coverage"] for name, own in run[key].items()} for run in runs]).mean()
        lines.append(f"{key}: means from {means.min():.4f} to {means.max():.4f}")
    # A rare class: 600 eights among 19,400 other digits.
    with np.load(folder / "mnist_train.npz") as train, np.load(folder / "mnist_test.npz") as test:
        rows = np.concatenate([np.flatnonzero(train["y"] == 8)[:600], np.flatnonzero(train["y"] != 8)[:19_400]])
        sets = (train["x"][rows], train["y"][rows]), (test["x"], test["y"])
    runs = feduq.compare("mlp", *sets, positive=8, **settings | {"repeats": 5}).runs
    lines.append(f"3% positives: {np.mean([run['classes']['1']['coverage'] for run in runs]):.4f} of them covered")
    return "\n".join(lines)


def overhead(folder):
    """All time outside the rounds is charged to calibration, reading the file and setting up included."""
    fit = feduq.fit  # its first use imports torch
    began = time.perf_counter()
    predictor = fit("auto", folder / "mnist_train.npz", workers=20)
    whole = time.perf_counter() - began
    rounds = feduq.evaluate(predictor, folder / "mnist_test.npz")["train_seconds"]
    return f"the fit takes {whole:.1f} s, its rounds {rounds:.1f} s: {whole / rounds - 1:.1%} more"


def bfloat16(folder):
    return "\n".join(table(folder, "mlp", methods="global", precision=kind) for kind in ("float32", "bfloat16"))


if __name__ == "__main__":
    for part in (methods, coverage, overhead, bfloat16):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            print(part.__name__, part(Path(sys.argv[1])), sep="\n", flush=True)

"""MNIST with 20 workers and default settings, under attack.

Usage: python benchmarks/attacks.py DATA_FOLDER [poison] [fgsm]
The folder holds mnist_train.npz and mnist_test.npz.
"""

import sys
import tempfile
from pathlib import Path

import feduq
from feduq.methods.registry import METHODS

CASES = [
    (None, "mean"),
    ("weights", "mean"),
    ("weights", "median"),
    ("weights", "trimmed-mean"),
    ("labels", "mean"),
    ("labels", "median"),
]


def compare(folder, **settings):
    """With plain averaging, which is the default beside a robust aggregator, so that only the aggregator differs."""
    files = folder / "mnist_train.npz", folder / "mnist_test.npz"
    return feduq.compare("auto", *files, workers=20, server_optimizer="sgd", **settings)


def poison(folder):
    for kind, aggregator in CASES:
        attack = {"poisoned_workers": 4, "poison": kind} if kind else {}
        try:
            (run,) = compare(folder, methods="global", aggregator=aggregator, **attack).runs
            named = {name: round(factor, 1) for name, factor in run.get("standing_out", {}).items()}
            outcome = f"accuracy {run['accuracy']:.2%}; attackers {run.get('poisoned')}; named {named}"
        except feduq.FeduqError as error:
            outcome = str(error)
        print(f"{kind or 'no'} poison, {aggregator}: {outcome}", flush=True)


def fgsm(folder):
    """Prints each method as it ends. The checkpoints let later ones reuse the training of earlier ones."""
    with tempfile.TemporaryDirectory() as checkpoints:
        for method in METHODS:
            frame = compare(folder, methods=method, fgsm=0.1, resume=checkpoints).to_frame()
            shown = frame.filter(regex=r"^(method|accuracy|fgsm_accuracy|ood\.fgsm\..*auroc|unfamiliar\.fgsm)$")
            print(shown.round(4).to_string(), flush=True)


if __name__ == "__main__":
    for part in (poison, fgsm):
        if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
            part(Path(sys.argv[1]))

"""MNIST with 20 private workers and default settings, and the reported ε beside that of Google's dp-accounting.

Usage: python benchmarks/privacy.py DATA_FOLDER [EPSILON ...]
The folder holds mnist_train.npz, mnist_test.npz and kmnist_test.npz. It needs the extra dev.
"""

import sys
from pathlib import Path

import dp_accounting as dp

import feduq


def reference(run):
    accountant = dp.pld.PLDAccountant()
    for noise in run["noise"]:
        step = dp.PoissonSampledDpEvent(noise["rate"], dp.GaussianDpEvent(noise["multiplier"]))
        accountant.compose(step, noise["steps"])
    return accountant.get_epsilon(run["delta"])


if __name__ == "__main__":
    files = [Path(sys.argv[1], f"{name}.npz") for name in ("mnist_train", "mnist_test", "kmnist_test")]
    print("budget, method, spent, dp-accounting, multiplier, accuracy, ECE, KMNIST by entropy, errors by entropy")
    for epsilon in map(float, sys.argv[2:] or (8, 3, 1)):
        for run in feduq.compare("auto", *files, workers=20, epsilon=epsilon, methods=["global", "mc-dropout"]).runs:
            figures = [run["epsilon"], reference(run), run["noise"][0]["multiplier"], run["accuracy"], run["ece"]]
            figures += [run["ood"]["kmnist_test"]["entropy"]["auroc"], run["errors"]["entropy"]["auroc"]]
            print(epsilon, run["method"], *(f"{figure:.4f}" for figure in figures), flush=True)

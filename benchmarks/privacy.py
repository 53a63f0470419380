"""Private training with default settings, and the reported ε beside that of Google's dp-accounting.

Usage: python benchmarks/privacy.py DATA [MODEL:EPSILON:RUNS[:CALIBRATION_SHARE] ...]
MODEL is linear, mlp or cnn, on MNIST with 20 workers, or adult, for that table with 5. DATA holds
mnist/{mnist_train,mnist_test,kmnist_test}.npz and tables/adult.csv. It needs the extra dev.
"""

import sys
import warnings
from pathlib import Path

import dp_accounting as dp
import pandas as pd

import feduq

SHOWN = r"^(epsilon|accuracy|ece|.*coverage|(ood.*|errors).entropy.auroc|status.*share|unfamiliar.*|train_seconds)$"


def reference(run):
    """A row either trains or is held out, so the costlier side counts."""
    sides = {side: dp.pld.PLDAccountant() for side in ("noise", "held_out_noise")}
    for side, accountant in sides.items():
        for noise in run[side]:
            step = dp.PoissonSampledDpEvent(noise["rate"], dp.GaussianDpEvent(noise["multiplier"]))
            accountant.compose(step, noise["steps"])
    return max(accountant.get_epsilon(run["delta"]) for accountant in sides.values())


def by_class(run):
    return {f"coverage of {label}": own["coverage"] for label, own in run["classes"].items() if "coverage" in own}


def compared(data, model, **settings):
    if model == "adult":
        table = {"target": "income", "schema": Path(__file__).with_name("adult_schema.toml"), "workers": 5}
        return feduq.compare("auto", data / "tables/adult.csv", **table, **settings)
    files = (data / f"mnist/{name}.npz" for name in ("mnist_train", "mnist_test", "kmnist_test"))
    return feduq.compare(model, *files, workers=20, **settings)


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for case in sys.argv[2:] or (
        "linear:8:3:0",
        "mlp:8:3:0",
        "cnn:8:3:0",
        "adult:3:3:0",
        "cnn:3:1",
        "cnn:3:1:0",
        "linear:3:10",
        "adult:3:3",
    ):
        model, epsilon, repeats, share, *_ = *case.split(":"), None
        settings = {"epsilon": float(epsilon), "repeats": int(repeats), "calibration_share": share and float(share)}
        comparison = compared(Path(sys.argv[1]), model, methods="global", **settings)
        more = [
            {"dp-accounting": reference(run), "multiplier": run["noise"][0]["multiplier"]} | by_class(run)
            for run in comparison.runs
        ]
        figures = comparison.to_frame().filter(regex=SHOWN).join(pd.DataFrame(more))
        print(case, figures.agg(["mean", "std"]).round(4).T.to_string(), sep="\n", flush=True)

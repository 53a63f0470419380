"""Default settings on the first 12,000 rows of an image set with 20 workers: label skew, and three of the methods.

Usage: python benchmarks/images.py DATA [PART ...]
DATA holds mnist_{train,test}.npz, cifar10_{train,test}.npz and svhn_test.npz. The parts are mnist, mnist_skewed,
cifar10_skewed, methods (on CIFAR-10), rotating and swag. The last two are experiments on why a method is weak.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import feduq

ROWS, WORKERS = 12_000, 20
SHOWN = r"^(method|accuracy|ood\.svhn_test\.(entropy|variance|distance)\.auroc|bytes_up|train_seconds)$"


def first_rows(data, name):
    with np.load(data / f"{name}_train.npz") as file:
        return file["x"][:ROWS], file["y"][:ROWS]


def compared(data, name, methods="global", **settings):
    comparison = feduq.compare(
        "auto", first_rows(data, name), data / f"{name}_test.npz", methods=methods, **{"workers": WORKERS} | settings
    )
    return comparison.to_frame().filter(regex=SHOWN).round(4).to_string()


def mnist(data):
    return compared(data, "mnist")


def mnist_skewed(data):
    return compared(data, "mnist", partition="classes:2")


def cifar10_skewed(data):
    return compared(data, "cifar10", partition="classes:2")


def methods(data):
    return compared(data, "cifar10", ["global", "swag", "rotating-ensemble", "pooled"], ood=data / "svhn_test.npz")


def rotating(data):
    """One step a round, with momentum. Kept by the workers, it is four rounds old; kept by the server, it is fresh.

    For `global` the two are the same arithmetic. The images are halved in size, to make the runs short.
    """
    (x, y), test = first_rows(data, "cifar10"), np.load(data / "cifar10_test.npz")
    sets = (x[:, ::2, ::2], y), (test["x"][:, ::2, ::2], test["y"])
    common = {"workers": WORKERS, "rounds": 480, "local_steps": 1, "batch_size": 25, "lr": 0.1, "calibration_share": 0}
    at_workers, at_server = {"keep_momentum": True}, {"momentum": 0, "server_optimizer": "momentum", "server_lr": 1}
    runs = {
        "global": at_workers | {"methods": "global"},
        "rotating, momentum at the workers": at_workers | {"methods": "rotating-ensemble"},
        "rotating, momentum at the server": at_server | {"methods": "rotating-ensemble"},
        "global on as many rows as one member": at_server | {"methods": "global", "participation": 0.25},
    }
    return "\n".join(
        f"{name}: {feduq.compare('cnn', *sets, **common | own).runs[0]['accuracy']:.4f}" for name, own in runs.items()
    )


def swag(data):
    """The scores of posteriors around one model, against SVHN as it is, and at the contrast of CIFAR-10."""
    train, familiar, svhn = (
        first_rows(data, "cifar10"),
        *(np.load(data / f"{own}_test.npz")["x"][:2000] for own in ("cifar10", "svhn")),
    )
    offsets = svhn - (middle := svhn.mean((1, 2), keepdims=True))
    gain = familiar.std((1, 2)).mean() / svhn.std((1, 2)).mean()
    unfamiliar = {
        "as it is": svhn,
        f"contrast times {gain:.2f}": (middle + gain * offsets).clip(0, 255).astype(np.uint8),
    }
    start, lines = feduq.fit("auto", train, workers=WORKERS), []
    wider = {"swag_lr": 5 * start.config["swag_lr"]}
    for method, more in (("swag", {}), ("swag", wider), ("mc-dropout", {}), ("laplace", {})):
        predictor = feduq.fit("auto", train, start_from=start, rounds=0, method=method, **more)
        usual = predictor.predict(familiar).scores
        for name, images in unfamiliar.items():
            scores = predictor.predict(images).scores
            truth = np.repeat([0, 1], [len(familiar), len(images)])
            aurocs = {own: round(roc_auc_score(truth, np.r_[usual[own], scores[own]]), 3) for own in scores}
            lines.append(f"{method} {more}, SVHN {name}: {aurocs}")
    return "\n".join(lines)


PARTS = {part.__name__: part for part in (mnist, mnist_skewed, cifar10_skewed, methods, rotating, swag)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        print(name, PARTS[name](Path(sys.argv[1])), sep="\n", flush=True)

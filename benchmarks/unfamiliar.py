"""What default settings mark as unfamiliar among pictures, and what that costs. Shares are counted from `predict`.

Usage: OMP_NUM_THREADS=1 python benchmarks/unfamiliar.py DATA [cifar10] [mnist]
DATA holds {cifar10,mnist}_{train,test}.npz and {svhn,cifar100,kmnist}_test.npz. The first 12,000 rows train, on 20
workers.
"""

import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from images import WORKERS, first_rows
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

import feduq
from feduq.calibration.detector import Detector
from feduq.inference.predictor import Predictor, unwrap

SCORES = ("entropy", "distance", "ood_score")


def pictures(data, name):
    return np.load(data / f"{name}_test.npz")["x"]


def spoilt(x):
    rng, shape = np.random.default_rng(0), x.shape
    made = {
        "blank": np.broadcast_to(rng.integers(0, 256, (len(x), 1, 1, *shape[3:])), shape),
        "dark": x * 0.1,
        "static": rng.integers(0, 256, shape),
        "blurred": gaussian_filter(x.astype(float), (0, 1.5, 1.5, 0)[: x.ndim]),
        "noisy": x + rng.normal(0, 50, shape),
    }
    return {name: own.clip(0, 255).astype(np.uint8) for name, own in made.items()}


def judged(data, name, others):
    """`distance` and `entropy` flag at the same rate of false alarms as the status, and FGSM moves pixels by 8/255."""
    model, test = feduq.fit("auto", first_rows(data, name), workers=WORKERS), pictures(data, name)
    usual, rows = model.predict(test), {}
    rate = np.mean(usual.status == "unfamiliar")
    for key, x in ({own: pictures(data, own) for own in others} | spoilt(test[:2000])).items():
        answers, truth = model.predict(x), np.repeat([0, 1], [len(test), len(x)])
        rows[key] = {"unfamiliar": np.mean(answers.status == "unfamiliar")}
        for score in SCORES:
            rows[key][f"{score} AUROC"] = roc_auc_score(truth, np.r_[usual.scores[score], answers.scores[score]])
        for score in SCORES[:2]:
            rows[key][f"by {score}"] = np.mean(answers.scores[score] > np.quantile(usual.scores[score], 1 - rate))
    run = feduq.evaluate(model, data / f"{name}_test.npz", fgsm=8 / 255)
    rows["fgsm"] = {f"{score} AUROC": run["ood"]["fgsm"][score]["auroc"] for score in SCORES}
    rows["fgsm"]["unfamiliar"] = run["unfamiliar"]["fgsm"]
    costs = f"false alarms {rate:.4f}, calibration {run['calibration_bytes'] / 1e6:.1f} MB"
    return f"{pd.DataFrame(rows).T.round(4).to_string()}\n{costs}, prediction {slowdown(model, test[:2000]):.3f} times"


def slowdown(model, x):
    """The median time of `predict`, over that of the same model without its inner layers' distances."""
    own = unwrap(model)
    plain = replace(own, calibrated=replace(own.calibrated, detector=Detector(own.calibrated.detector.distances)))
    times = np.zeros((9, 2))
    for turn in times:
        for place, predictor in enumerate((model, Predictor(plain))):
            began = time.process_time()
            predictor.predict(x)
            turn[place] = time.process_time() - began
    return np.median(times[:, 0] / times[:, 1])


def cifar10(data):
    return judged(data, "cifar10", ["svhn", "cifar100"])


def mnist(data):
    return judged(data, "mnist", ["kmnist"])


PARTS = {part.__name__: part for part in (cifar10, mnist)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        print(name, PARTS[name](Path(sys.argv[1])), sep="\n", flush=True)

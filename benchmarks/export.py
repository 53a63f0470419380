"""Exported models in an environment that has only onnxruntime and numpy, against `predict`.

Usage: OMP_NUM_THREADS=1 python benchmarks/export.py DATA PYTHON [PART ...]
PYTHON is the interpreter of that environment. The parts are heart, parkinsons, mnist, stroke and methods. DATA holds
heart/{cleveland,hungarian,switzerland,va}.csv, parkinsons/parkinsons_updrs.data, stroke/ist.csv and
mnist/{mnist_train,mnist_test,kmnist_test}.npz.
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import feduq
from feduq.methods.registry import METHODS

CODES = ["cp", "restecg", "slope", "thal"]  # of the heart data
CALLER = """
import sys, time
import numpy as np, onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session, rows = onnxruntime.InferenceSession("model.onnx", options), np.load("rows.npz")
rows = {own.name: rows[own.name] for own in session.get_inputs()}
rows = {name: values.astype(object) if values.dtype.kind == "U" else values for name, values in rows.items()}

def run(start, count):
    batch, began = {name: values[start : start + count] for name, values in rows.items()}, time.perf_counter()
    return session.run(None, batch), time.perf_counter() - began

total = len(next(iter(rows.values())))
parts = zip(*(run(start, 1000)[0] for start in range(0, total, 1000)))
answers = {own.name: np.concatenate(part) for own, part in zip(session.get_outputs(), parts)}
answers = {name: values.astype(str) if values.dtype == object else values for name, values in answers.items()}
np.savez("answers.npz", seconds=np.median([run(row, 1)[1] for row in range(500)]), **answers)
"""


def compare(name, model, x, python, data=None):
    """Export the model, run the file on x with that interpreter, and return how its answers differ from predict's."""
    if isinstance(x, pd.DataFrame):
        numbers = x.select_dtypes("number")
        inputs = {c: x[c].to_numpy(float) if c in numbers else x[c].fillna("").to_numpy(str) for c in x}
    else:
        inputs = {"x": x}
    with tempfile.TemporaryDirectory() as scratch:
        began = time.process_time()
        model.export(Path(scratch, "model.onnx"), data=data)
        seconds, size = time.process_time() - began, Path(scratch, "model.onnx").stat().st_size
        np.savez(Path(scratch, "rows.npz"), **inputs)
        subprocess.run([python, "-I", "-c", CALLER], cwd=scratch, check=True)
        got = dict(np.load(Path(scratch, "answers.npz")))
    expected, main = model.predict(x), "probabilities" if model.classes else "mean"
    print(
        f"| {name} | `{model.method}` | {len(x):,} | {np.abs(got[main] - getattr(expected, main)).max():.0e} "
        f"| {(got['status'] == expected.status).mean():.2%} | {(expected.status == 'unfamiliar').mean():.0%} "
        f"| {1000 * got['seconds']:.2f} ms | {size / 1e6:.1f} MB | {seconds:.0f} s |",
        flush=True,
    )


def with_odd_rows(frame):
    """Return the rows, followed by a copy in which 5% of the cells are gaps and 5% of the words are new."""
    rng, odd = np.random.default_rng(0), frame.copy()
    for name in frame.select_dtypes(exclude="number"):
        odd[name] = odd[name].mask(rng.random(len(odd)) < 0.05, "never seen")
    return pd.concat([frame, odd.mask(rng.random(odd.shape) < 0.05)], ignore_index=True)


def heart(data, python, methods=("swag",), **settings):
    files = [data / f"heart/{site}.csv" for site in ("cleveland", "hungarian", "switzerland", "va")]
    frame = pd.concat([pd.read_csv(file, na_values="?", dtype=dict.fromkeys(CODES, str)) for file in files])
    for method in methods:
        network = "linear" if method == "one-round" else "auto"
        model = feduq.fit(
            network, files, target="disease", categorical=CODES, missing="chol:0", method=method, **settings
        )
        compare("Heart", model, with_odd_rows(frame.drop(columns="disease")), python)


def methods(data, python):
    heart(data, python, METHODS, rounds=10)


def parkinsons(data, python):
    frame = pd.read_csv(data / "parkinsons/parkinsons_updrs.data").drop(columns="motor_UPDRS")
    frame["sex"] = frame["sex"].map({0: "male", 1: "female"})
    model = feduq.fit("auto", frame, target="total_UPDRS", worker_column="subject#", method="laplace", rounds=20)
    compare("Parkinson's", model, with_odd_rows(frame.drop(columns=["total_UPDRS", "subject#"])), python)


def stroke(data, python):
    frame = pd.read_csv(data / "stroke/ist.csv").drop(columns=["HOSPNUM", "dead_14_days"])
    settings = {"subgroups": "SEX,AGE:65:80", "max_error": 0.2, "method": "mc-dropout", "workers": 5, "rounds": 20}
    model = feduq.fit("auto", frame, target="dead_or_dependent", **settings)
    compare("Stroke", model, with_odd_rows(frame.drop(columns="dead_or_dependent")), python, frame)


def mnist(data, python):
    settings = {"method": "global-ensemble", "workers": 4, "rounds": 10, "local_steps": 5}
    model = feduq.fit("auto", data / "mnist/mnist_train.npz", **settings)
    x = np.concatenate([np.load(data / f"mnist/{name}_test.npz")["x"] for name in ("mnist", "kmnist")])
    compare("MNIST and KMNIST", model, x, python)


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    parts = {part.__name__: part for part in (heart, parkinsons, mnist, stroke, methods)}
    print("| Data | Method | Rows | Largest difference | Same status | Unfamiliar | One row | File | Export |")
    for part in sys.argv[3:] or parts:
        parts[part](Path(sys.argv[1]), sys.argv[2])

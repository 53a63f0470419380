"""Run each kind of job on a GPU, on made-up data, and print what came of it.

Usage: python scripts/check_gpu.py [DEVICE]
A job passes if its seed gives the same answers twice, and if the saved model gives the same statuses on the CPU.
The exit status is 1 if any job fails, and 2 if the device cannot be used.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import feduq
from feduq.methods.registry import METHODS
from feduq.models.network import choose_device

ROWS = 800
SHORT = {"workers": 4, "rounds": 3, "local_steps": 4}


def table(seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"load": random.normal(size=ROWS), "kind": random.choice(["pump", "fan"], ROWS)})
    return frame.assign(days=random.exponential(np.exp(-frame["load"])), failed=random.random(ROWS) < 0.7)


def images(seed):
    pixels = np.random.default_rng(seed).integers(0, 200, (ROWS, 16, 16, 3), np.uint8)
    labels = np.arange(ROWS) % 3
    pixels[np.arange(ROWS), :, :, labels] += 50
    return pixels, labels


CLASSES, QUANTITY = {"target": "kind"}, {"target": "load"}
JOBS = {f"table, {name}": (table, CLASSES | {"method": name}) for name in METHODS} | {
    "regression": (table, QUANTITY),
    "survival": (table, {"target": "days", "event": "failed", "horizon": 0.5}),
    "windows": (table, QUANTITY | {"window": 8}),
    "the loop engine": (table, CLASSES | {"engine": "loop"}),
    "masks": (table, CLASSES | {"secure": True}),
    "the median": (table, CLASSES | {"aggregator": "median"}),
    "cnn": (images, {}),
    "cnn, swag": (images, {"method": "swag", "swag_steps": 4}),
    "resnet9": (images, {"model": "resnet9", "width": 8, "augment": "crop,flip"}),
    "resnet9 in bfloat16": (images, {"model": "resnet9", "width": 8, "precision": "bfloat16"}),
    "differential privacy": (images, {"epsilon": 8}),
}


def numbers(answers):
    return answers.mean if answers.probabilities is None else answers.probabilities


def check(make, settings, device):
    """Return what is wrong with the job on this device."""
    settings, new = SHORT | settings, make(1)
    model, new = settings.pop("model", "auto"), new[0] if isinstance(new, tuple) else new
    predictor = feduq.fit(model, make(0), device=device, **settings)
    answers, faults = predictor.predict(new), []
    if "epsilon" not in settings:  # whose noise follows no seed
        again = feduq.fit(model, make(0), device=device, **settings).predict(new)
        if not np.array_equal(numbers(answers), numbers(again)):
            faults.append(
                f"one seed gives answers that differ by {np.abs(numbers(answers) - numbers(again)).max():.1e}"
            )
    with tempfile.TemporaryDirectory() as folder:
        predictor.save(Path(folder, "model"))
        on_cpu = feduq.load(Path(folder, "model"), device="cpu").predict(new)
    if differing := int(np.sum(answers.status != on_cpu.status)):
        faults.append(f"{differing} of {len(answers)} statuses differ on the CPU")
    return faults


def main(device="cuda"):
    warnings.simplefilter("ignore", feduq.FeduqWarning)  # these jobs are too short to learn
    try:
        choose_device(device)
    except feduq.FeduqError as error:
        print(error, file=sys.stderr)
        return 2
    failed = 0
    for name, (make, settings) in JOBS.items():
        began = time.perf_counter()
        try:
            faults = check(make, settings, device)
        except Exception as error:
            faults = [f"{type(error).__name__}: {error}"]
        failed += bool(faults)
        print(f"{name:30} {time.perf_counter() - began:5.1f} s  {'; '.join(faults) or 'passes'}", flush=True)
    print(f"{len(JOBS) - failed} of {len(JOBS)} jobs pass on {device}.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

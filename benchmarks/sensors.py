"""Phone sensors with default settings, one worker for each subject, judged on new subjects: as arrays, and as a log.

Usage: python benchmarks/sensors.py DATA
DATA holds activity/{train,test,transitions}.npz: UCI HAPT as windows of 6 × 128 that overlap by half, with `subject`.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import feduq

SHOWN = r"^(rows|accuracy|coverage|ood\..*\.auroc|unfamiliar\..*|status.unfamiliar.share|train_seconds)$"


def as_log(path, folder):
    """The first halves of the windows, end to end, are the signal as it was recorded, with jumps between activities."""
    with np.load(path) as file:
        halves = file["x"][:, :, :64].astype("f").transpose(0, 2, 1).reshape(-1, 6)
        frame = pd.DataFrame(halves).add_prefix("channel ")
        frame = frame.assign(subject=file["subject"].repeat(64), activity=file["y"].repeat(64))
    frame.to_csv(log := Path(folder, f"{path.stem}.csv"), index=False, float_format="%.4f")
    return log


def shown(*sets, **settings):
    comparison = feduq.compare("auto", *sets, worker_column="subject", methods="global", **settings)
    return comparison.to_frame().filter(regex=SHOWN).T.round(4).to_string(header=False)


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    files = [Path(sys.argv[1], f"activity/{name}.npz") for name in ("train", "test", "transitions")]
    print("arrays", shown(*files), sep="\n", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        print("log", shown(*(as_log(file, scratch) for file in files[:2]), target="activity", window=128), sep="\n")

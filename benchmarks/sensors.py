"""Windows of phone sensors as arrays, with default settings and one worker for each subject, judged on new subjects.

Usage: python benchmarks/sensors.py DATA
DATA holds activity/{train,test,transitions}.npz: UCI HAPT as windows of 6 × 128 that overlap by half, with `subject`.
Every figure is counted from `predict`, for three seeds.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from new_rows import of_classes

import feduq


def run(data, seed):
    model = feduq.fit("auto", data / "train.npz", worker_column="subject", seed=seed)
    figures = of_classes(model, model.predict(data / "test.npz"), np.load(data / "test.npz")["y"])
    return figures | {"transitions flagged": np.mean(model.predict(data / "transitions.npz").status == "unfamiliar")}


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    table = pd.DataFrame(run(Path(sys.argv[1], "activity"), seed) for seed in range(3)).T
    print(table.assign(mean=table.mean(axis=1)).round(3).to_string())

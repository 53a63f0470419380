"""Default settings on two public tables, against scikit-learn's linear models on the same rows, pooled.

Usage: python benchmarks/tables.py DATA_FOLDER
The folder holds heart/{cleveland,hungarian,switzerland,va}.csv (UCI Heart Disease with a header, and the target as
`disease`), heart/raw/processed.*.data as published, and parkinsons/parkinsons_updrs.data.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import feduq

SITES = ("cleveland", "hungarian", "switzerland", "va")
REPEATS = 5


def split(frame, share, seed):
    held = np.random.default_rng(seed).permutation(len(frame)) < round(share * len(frame))
    return frame[~held], frame[held]


def heart(folder):
    frames = {site: pd.read_csv(folder / f"{site}.csv", na_values="?") for site in SITES}
    names = list(frames["va"])
    raw = {site: (folder / "raw" / f"processed.{site}.data").read_text().splitlines() for site in SITES}
    results = []
    for seed in range(REPEATS):
        parts = {site: split(frame, 0.2, seed) for site, frame in frames.items()}
        train, test = (pd.concat([part[side] for part in parts.values()]) for side in (0, 1))
        baseline = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler(), LogisticRegression())
        baseline.fit(train[names[:-1]], train["disease"])
        began = time.perf_counter()
        model = feduq.fit("auto", {site: part[0] for site, part in parts.items()}, target="disease", seed=seed)
        result = {"seconds a fit": time.perf_counter() - began, "feduq": feduq.evaluate(model, test)["accuracy"]}
        absurd = pd.concat([test[:20].assign(chol=25_000), test[:20].assign(age=500)])
        result["absurd rows marked"] = (model.predict(absurd).status == "unfamiliar").mean()
        result["feduq, raw files"] = from_raw_files(raw, parts, names, seed)
        results.append(result | {"logistic regression": baseline.score(test[names[:-1]], test["disease"])})
    return pd.DataFrame(results)


def from_raw_files(lines, parts, names, seed):
    with tempfile.TemporaryDirectory() as scratch:
        train, test = ([Path(scratch, f"{site}.{side}") for site in SITES] for side in ("train", "test"))
        for site, *paths in zip(SITES, train, test, strict=True):
            for path, part in zip(paths, parts[site], strict=True):
                path.write_text("\n".join(lines[site][row] for row in part.index))
        reading = {"columns": names, "target": "disease", "positive": "1,2,3,4", "missing": "chol:0"}
        return feduq.evaluate(feduq.fit("auto", train, seed=seed, **reading), test)["accuracy"]


def parkinsons(path):
    frame, results = pd.read_csv(path), []
    features = [name for name in frame if name not in ("subject#", "motor_UPDRS", "total_UPDRS")]
    for seed in range(REPEATS):
        train, test = split(frame, 0.25, seed)
        error = (
            LinearRegression().fit(train[features], train["total_UPDRS"]).predict(test[features]) - test["total_UPDRS"]
        )
        model = feduq.fit(
            "auto", train, target="total_UPDRS", worker_column="subject#", ignore="motor_UPDRS", seed=seed
        )
        run = feduq.evaluate(model, test)
        own = {"feduq": run["rmse"]} | {name: run[name] for name in ("coverage", "interval_width") if name in run}
        results.append(own | {"linear regression": np.sqrt(np.mean(error**2))})
    return pd.DataFrame(results)


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    data = Path(sys.argv[1])
    print("Heart disease, accuracy", heart(data / "heart").agg(["mean", "std"]).round(4).to_string(), sep="\n")
    table = parkinsons(data / "parkinsons" / "parkinsons_updrs.data")
    print("Parkinson's, RMSE", table.agg(["mean", "std", "min", "max"]).round(3), sep="\n")

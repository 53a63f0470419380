"""Default settings on rows with one impossible value, and on ordinary rows of tables that invite false alarms.

Usage: python benchmarks/impossible_values.py DATA [PART ...]
DATA holds heart/*.csv and stroke/ist.csv. Every figure is the share of `unfamiliar` rows, counted from `predict`.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from tables import SITES, split

import feduq

MMHG_IN_A_KPA, MG_DL_IN_A_MMOL_L = 7.5, 38.67


def flagged(model, **tables):
    return {name: np.mean(model.predict(table).status == "unfamiliar") for name, table in tables.items()}


def _stroke(data, share, seed):
    frame = pd.read_csv(data / "stroke/ist.csv").drop(columns=["HOSPNUM", "COUNTRY", "dead_14_days"])
    train, test = split(frame, share, seed)
    test = test.sample(min(5000, len(test)), random_state=seed)
    return flagged(
        feduq.fit("auto", train, target="dead_or_dependent", seed=seed),
        ordinary=test,
        age_150=test.assign(AGE=150),
        age_3=test.assign(AGE=3),
        kpa=test.assign(RSBP=(test["RSBP"] / MMHG_IN_A_KPA).round(1)),
        negative_delay=test.assign(RDELAY=-1),
    )


def stroke(data):
    """Three quarters of the stroke trial train."""
    yield _stroke(data, 0.25, 0)


def small_stroke(data):
    """About 600 of its patients train."""
    return (_stroke(data, 0.969, seed) for seed in range(3))


def heart(data):
    """Codes that never occurred at the four hospitals: cp has 1 to 4, thal 3, 6 and 7, restecg 0 to 2, slope 1 to 3."""
    for seed in range(5):
        parts = {site: split(pd.read_csv(data / f"heart/{site}.csv", na_values="?"), 0.25, seed) for site in SITES}
        train, test = {site: own[0] for site, own in parts.items()}, pd.concat(own[1] for own in parts.values())
        codes = {"cp": 5, "thal": 5, "restecg": 3, "slope": 4, "sex": 2, "ca": 4}
        yield flagged(
            feduq.fit("auto", train, target="disease", seed=seed),
            ordinary=test,
            **{f"{name}_{code}": test.assign(**{name: code}) for name, code in codes.items()},
            mmol=(measured := test[test["chol"] > 0]).assign(chol=(measured["chol"] / MG_DL_IN_A_MMOL_L).round(1)),
        )


def _made_up(rows, columns, seed):
    """Normal, lognormal, Pareto, zero-inflated and Poisson columns in turn, of which the first is an age."""
    rng, size = np.random.default_rng(seed), rows + 4000
    kinds = [
        lambda: rng.normal(55, 10, size).round(),
        lambda: rng.lognormal(0, 1.5, size),
        lambda: rng.pareto(1.5, size),
        lambda: rng.lognormal(5, 1, size) * (rng.random(size) < 0.2),
        lambda: rng.poisson(1, size),
    ]
    frame = pd.DataFrame({f"c{at}": kinds[at % len(kinds)]() for at in range(columns)})
    frame["y"] = frame["c0"] + rng.normal(0, 10, size) > 55
    model, test = feduq.fit("auto", frame[:rows], target="y", seed=seed), frame[rows:]
    return flagged(model, ordinary=test, age_500=test.assign(c0=500), negative_count=test.assign(c4=-1))


def long_tails(data):
    """1,000 rows of 20 columns."""
    return (_made_up(1000, 20, seed) for seed in range(10, 15))


def wide(data):
    """400 rows of 200 columns."""
    return (_made_up(400, 200, seed) for seed in range(10, 15))


PARTS = {part.__name__: part for part in (stroke, small_stroke, heart, long_tails, wide)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        figures = pd.DataFrame(PARTS[name](Path(sys.argv[1]))).agg(["mean", "min", "max"])
        print(name, figures.round(4).to_string(), sep="\n", flush=True)

"""Default fits on large made-up tables of 50 columns, against scikit-learn's boosting on the same rows, pooled.

Usage: python benchmarks/large_tables.py [ROWS ...] [TABLE ...]
The rows are by default 200,000 and 1,000,000. Each table is fitted as a classification and as a regression, and judged
on 50,000 further rows. Both contenders get a DataFrame and all cores, and have made a small fit before they are timed.
"""

import sys
import time
import warnings

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import feduq

COLUMNS, TEST_ROWS = 50, 50_000


def smooth(x, random):
    """Slopes, products and waves in twenty columns."""
    slopes = x[:, :20] @ random.normal(size=20) / 3
    return slopes + x[:, 0] * x[:, 1] + np.sin(2 * x[:, 2]) + np.abs(x[:, 3]) + x[:, 4] * x[:, 5] / 2


def friedman(x, random):
    """Friedman's (1991) first function. Only five columns matter."""
    u = 1 / (1 + np.exp(-1.7 * x[:, :5]))
    return 10 * np.sin(np.pi * u[:, 0] * u[:, 1]) + 20 * (u[:, 2] - 0.5) ** 2 + 10 * u[:, 3] + 5 * u[:, 4]


def steps(x, random):
    """Jumps in ten columns and in five pairs, which is what trees are made for."""
    above = x[:, :10] > random.normal(size=10) / 1.5
    return above @ random.normal(size=10) + (above[:, :5] & above[:, 5:]) @ random.normal(size=5)


TABLES = {table.__name__: table for table in (smooth, friedman, steps)}


def made_up(table, rows, task, seed=0):
    """The noise has half the standard deviation of the signal. A class is the side of the median."""
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows + TEST_ROWS, COLUMNS))
    signal = TABLES[table](x, np.random.default_rng([seed, 1]))
    y = signal / signal.std() + random.normal(size=len(x)) / 2
    frame = pd.DataFrame(x).add_prefix("x").assign(y=y if task == "regression" else (y > np.median(y)).astype(int))
    return frame[:rows], frame[rows:]


def with_boosting(train, task):
    kind = HistGradientBoostingRegressor if task == "regression" else HistGradientBoostingClassifier
    return kind(random_state=0).fit(train.drop(columns="y"), train["y"]).predict


def with_feduq(train, task):
    model = feduq.fit("auto", train, target="y")
    return lambda x: getattr(model.predict(x), "mean" if task == "regression" else "labels")


def measure(fit, train, test, task):
    """The seconds of the fit, and its RMSE or its accuracy in percent."""
    began = time.perf_counter()
    predict = fit(train, task)
    seconds, answers, y = time.perf_counter() - began, predict(test.drop(columns="y")), test["y"].to_numpy()
    return seconds, np.sqrt(np.mean((answers - y) ** 2)) if task == "regression" else 100 * np.mean(answers == y)


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for fit in (with_boosting, with_feduq):
        fit(made_up("smooth", 300, "classification")[0], "classification")
    for rows in [int(word) for word in sys.argv[1:] if word.isdigit()] or (200_000, 1_000_000):
        for table in [word for word in sys.argv[1:] if not word.isdigit()] or TABLES:
            for task in ("classification", "regression"):
                parts = made_up(table, rows, task)
                theirs, ours = (measure(fit, *parts, task) for fit in (with_boosting, with_feduq))
                print(
                    f"{rows:,} rows, {table}, {task}: boosting {theirs[0]:.1f} s and {theirs[1]:.4g}; "
                    f"feduq {ours[0]:.1f} s and {ours[1]:.4g}; ratio {ours[0] / theirs[0]:.2f}",
                    flush=True,
                )

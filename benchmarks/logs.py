"""Sensor logs with default settings: remaining life, the last month of an hourly log, and a forecast.

Usage: python benchmarks/logs.py DATA [PART ...]
DATA holds turbofan/FD00{1,2,4}_{train,test}.csv.gz (NASA's C-MAPSS, with a header, `rul` capped at 125, and `plant`),
tables/SeoulBikeData.csv, air/*.csv.gz (UCI Beijing Multi-Site Air Quality) and activity/{train,test}.npz (UCI HAPT).
Every figure is counted from `predict` over the full windows, and is a mean of three seeds.
"""

import resource
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from new_rows import of_classes, of_numbers
from pyarrow import csv
from sklearn.metrics import root_mean_squared_error

import feduq
from feduq.tasks.prediction import subset

SEEDS = range(3)


def turbofan(name, data, seed):
    """Four plants. The headline is the error at each test engine's last cycle, however few cycles it has."""
    train, test = (pd.read_csv(data / f"turbofan/{name}_{part}.csv.gz") for part in ("train", "test"))
    model = feduq.fit("auto", train, target="rul", window=30, group="engine", worker_column="plant", seed=seed)
    answers, last, full = model.predict(test), ~test["engine"].duplicated(keep="last"), test["cycle"] >= 30
    figures = of_numbers(subset(answers, np.flatnonzero(full)), test["rul"][full])
    return {"rmse at the last cycle": root_mean_squared_error(test["rul"][last], answers.mean[last])} | figures


def bikes(data, seed):
    """November 2018, after training on the eleven months before it."""
    log, target = pd.read_csv(data / "tables/SeoulBikeData.csv", encoding_errors="replace"), "Rented Bike Count"
    model = feduq.fit("auto", log[:-720], target=target, window=24, seed=seed)
    figures = of_numbers(subset(model.predict(log[-743:]), np.arange(23, 743)), log[target][-720:])
    return figures | {"coverage by evaluate": feduq.evaluate(model, log[-743:])["coverage"]}


def air(data, seed):
    """PM2.5 a day ahead in the twelve months from March 2016, after training on the three years before them."""
    log = pd.concat([pd.read_csv(path, low_memory=False) for path in sorted(data.glob("air/*.csv.gz"))])
    log["time"] = pd.to_datetime(log[parts := ["year", "month", "day", "hour"]])
    log = log.drop(columns=["No", *parts]).reset_index(drop=True)
    train, test = log[log["time"] < "2016-03-01"], log[log["time"] >= "2016-02-27"]
    model = feduq.fit("auto", train, target="PM2.5", window=48, horizon=24, worker_column="station", seed=seed)
    level, answers = test.groupby("station")["PM2.5"], model.predict(test)
    judged = (level.shift(-24).notna() & (test["time"] >= "2016-03-01")).to_numpy()
    truth, answers = level.shift(-24)[judged], subset(answers, np.flatnonzero(judged))
    months = ((answers.lower <= truth) & (truth <= answers.upper)).groupby(test["time"].dt.month).mean()
    return of_numbers(answers, truth) | {
        "mean month's coverage": months.mean(),
        "worst month's coverage": months.min(),
        "last known value's rmse": root_mean_squared_error(truth, level.ffill()[judged]),
        "training mean's rmse": float(np.sqrt(np.mean((truth - train["PM2.5"].mean()) ** 2))),
    }


def as_log(path):
    """The first halves of the windows, end to end, are the signal as it was recorded, with jumps between activities."""
    with np.load(path) as file:
        frame = pd.DataFrame(file["x"][:, :, :64].astype("f").transpose(0, 2, 1).reshape(-1, 6)).add_prefix("channel ")
        return frame.assign(subject=file["subject"].repeat(64), activity=file["y"].repeat(64))


def activity(data, seed):
    """Phone sensors of new subjects, with one worker for each of the others."""
    train, test = (as_log(data / f"activity/{part}.npz") for part in ("train", "test"))
    model = feduq.fit("auto", train, target="activity", window=128, worker_column="subject", seed=seed)
    full = np.flatnonzero(test.groupby("subject").cumcount() >= 127)
    answers, truth = subset(model.predict(test), full), test["activity"][full]
    halves = full % 64 == 63  # at least half of such a window shows its label
    right = answers.labels == truth.to_numpy()
    return of_classes(model, answers, truth) | {"accuracy at every 64th row": right[halves].mean()}


def memory(data, seed):
    """A made-up CSV file of 2 million rows and 20 sensors, from 20 machines. Run it by itself."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "log.csv")).open("wb") as file:
            for machine in range(20):
                values = pd.DataFrame(np.random.default_rng(machine).normal(size=(100_000, 20))).add_prefix("s")
                times = pd.date_range("2024-01-01", periods=len(values), freq="s").astype(str)
                part = values.assign(y=values["s0"].rolling(20, 1).mean()).round(4).assign(time=times, machine=machine)
                csv.write_csv(pa.Table.from_pandas(part), file, csv.WriteOptions(include_header=not machine))
        feduq.fit("auto", path, target="y", window=64, worker_column="machine", seed=seed)
    return {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


PARTS = {name: partial(turbofan, name) for name in ("FD001", "FD002", "FD004")}
PARTS |= {part.__name__: part for part in (bikes, air, activity, memory)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or list(PARTS)[:-1]:
        runs = []
        for seed in SEEDS[: 1 if name == "memory" else None]:
            start = time.perf_counter()
            runs.append(PARTS[name](Path(sys.argv[1]), seed) | {"seconds": time.perf_counter() - start})
        table = pd.DataFrame(runs).T
        print(name, table.assign(mean=table.mean(axis=1)).round(3).to_string(), sep="\n", flush=True)

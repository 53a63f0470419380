"""Default settings on rows that are really new: next month's, new people's, and those of small tables.

Usage: python benchmarks/new_rows.py DATA [PART ...]
DATA holds air/*.csv.gz (UCI Beijing Multi-Site Air Quality, a file for each station), activity/{train,test}.npz,
parkinsons/parkinsons_updrs.data, heart/*.csv and stroke/ist.csv. Every figure is counted from `predict`.
"""

import sys
import time
import warnings
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from tables import SITES, split

import feduq


def of_numbers(answers, truth):
    return {
        "coverage": np.mean((answers.lower <= truth) & (truth <= answers.upper)),
        "rmse": root_mean_squared_error(truth, answers.mean),
        "width": np.mean(answers.upper - answers.lower),
        "unfamiliar": np.mean(answers.status == "unfamiliar"),
    }


def of_classes(model, answers, truth):
    truth, ok = np.asarray(truth), answers.status == "ok"
    wrong = answers.labels != truth
    return {
        "coverage": answers.sets[truth[:, None] == np.array(model.classes)].mean(),
        "set size": answers.sets.sum(1).mean(),
        "accuracy": 1 - wrong.mean(),
        "ok": ok.mean(),
        "ok and wrong": (ok & wrong).mean(),
        "unfamiliar": np.mean(answers.status == "unfamiliar"),
    }


def air(data):
    """PM2.5 a day ahead, in each month from March 2016, after training on the twelve months before it."""
    stations = {}
    for path in sorted(data.glob("air/*.csv.gz")):
        frame = pd.read_csv(path, low_memory=False)
        frame["time"] = pd.to_datetime(frame[parts := ["year", "month", "day", "hour"]])
        frame["tomorrow"] = frame["PM2.5"].shift(-24)
        stations[frame["station"][0]] = frame.drop(columns=["No", "station", *parts]).dropna(subset="tomorrow")

    def between(start, stop):
        return {name: own[own["time"].between(start, stop, "left")] for name, own in stations.items()}

    def for_boosting(frame):
        wind = pd.Categorical(frame["wd"], sorted(pd.concat(stations)["wd"].dropna().unique()))
        return frame.drop(columns=["time", "tomorrow"]).assign(wd=wind, hour=frame["time"].dt.hour)

    for month in pd.date_range("2016-03-01", periods=12, freq="MS"):
        train = between(month - pd.DateOffset(years=1), month - pd.DateOffset(days=1))
        pooled, test = pd.concat(train), pd.concat(between(month, month + pd.DateOffset(months=1)))
        answers = feduq.fit("auto", train, target="tomorrow").predict(test.drop(columns="tomorrow"))
        boosting = HistGradientBoostingRegressor(random_state=0).fit(for_boosting(pooled), pooled["tomorrow"])
        theirs = root_mean_squared_error(test["tomorrow"], boosting.predict(for_boosting(test)))
        yield of_numbers(answers, test["tomorrow"]) | {"boosting's rmse": theirs}


def activity(data):
    """Phone sensors of new subjects, after training with one worker for each of the others."""
    test = np.load(data / "activity/test.npz")
    for seed in range(3):
        model = feduq.fit("auto", data / "activity/train.npz", worker_column="subject", seed=seed)
        flagged = np.mean(model.predict(data / "activity/transitions.npz").status == "unfamiliar")
        yield of_classes(model, model.predict(test["x"]), test["y"]) | {"transitions flagged": flagged}


def parkinsons(data):
    """Twelve new patients after training on thirty, from the file as it is."""
    frame = pd.read_csv(data / "parkinsons/parkinsons_updrs.data")
    for seed in range(20):
        new = frame["subject#"].isin(np.random.default_rng(seed).choice(frame["subject#"].unique(), 12, replace=False))
        model = feduq.fit("auto", frame[~new], target="total_UPDRS", ignore="motor_UPDRS", seed=seed)
        yield of_numbers(model.predict(frame[new]), frame["total_UPDRS"][new])


def birth(data):
    """A made-up outcome that follows the date of birth, which is the table's only date."""
    rng = np.random.default_rng(0)
    years = rng.uniform(0, 70, 4000)
    born = (pd.Timestamp("1935-01-01") + pd.to_timedelta(365.25 * years, "D")).date
    frame = pd.DataFrame({"date_of_birth": born, "weight": rng.normal(75, 12, len(years))})
    train, test = split(frame.assign(ill=rng.random(len(years)) < expit((35 - years) / 6)), 0.5, 0)
    model = feduq.fit("auto", train, target="ill")
    yield of_classes(model, model.predict(test), test["ill"])


def heart(data):
    """Ten seeds on the same rows of four hospitals, for each of three splits."""
    for number in range(3):
        parts = {site: split(pd.read_csv(data / f"heart/{site}.csv"), 0.25, number) for site in SITES}
        train, test = {site: own[0] for site, own in parts.items()}, pd.concat(own[1] for own in parts.values())
        models = [feduq.fit("auto", train, target="disease", seed=seed) for seed in range(10)]
        answers = [model.predict(test) for model in models]
        differ = np.mean([np.mean(a.status != b.status) for a, b in combinations(answers, 2)])
        each = pd.DataFrame(of_classes(*pair, test["disease"]) for pair in zip(models, answers, strict=True))
        yield dict(each.mean()) | {"statuses that differ": differ}


def stroke(data):
    """The answers marked ok after training on 600 patients."""
    frame = pd.read_csv(data / "stroke/ist.csv").drop(columns=["HOSPNUM", "COUNTRY", "dead_14_days"])
    for seed in range(25):
        train, test = split(frame, 1 - 600 / len(frame), seed)
        model = feduq.fit("auto", train, target="dead_or_dependent", seed=seed)
        yield of_classes(model, model.predict(test), test["dead_or_dependent"])


def weak(data):
    """600 made-up rows, whose true risks have an AUROC of .65."""
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(10_600, 10))
        y = rng.random(len(x)) < expit(risk := 0.56 * x[:, :4].sum(1) / 2)
        model = feduq.fit("auto", (x[:600], y[:600]), seed=seed)
        yield of_classes(model, model.predict(x[600:]), y[600:]) | {"best auroc": roc_auc_score(y, risk)}


def risk(data):
    """The mean risk of death within 14 days for the other patients, less the rate among the 900 who trained."""
    frame = pd.read_csv(data / "stroke/ist.csv").drop(columns=["HOSPNUM", "COUNTRY", "dead_or_dependent"])
    train, test = split(frame, 1 - 900 / len(frame), 0)
    for seed in range(12):
        risks = feduq.fit("auto", train, target="dead_14_days", seed=seed).predict(test).probabilities[:, 1]
        yield {"mean risk less the rate": risks.mean() - np.mean(train["dead_14_days"] == "yes")}


def seconds(data):
    """The time of a fit of the four hospitals, and of `validate` on the stroke trial's countries."""
    hospitals, times = [data / f"heart/{site}.csv" for site in SITES], []
    for _ in range(6):
        began = time.perf_counter()
        feduq.fit("auto", hospitals, target="disease")
        times.append(time.perf_counter() - began)
    began, reading = time.perf_counter(), {"target": "dead_or_dependent", "ignore": "HOSPNUM,dead_14_days"}
    feduq.validate("auto", data / "stroke/ist.csv", worker_column="COUNTRY", **reading)
    yield {"heart": np.median(times[1:]), "validate": time.perf_counter() - began}


PARTS = {part.__name__: part for part in (air, activity, parkinsons, birth, heart, stroke, weak, risk, seconds)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        figures = pd.DataFrame(PARTS[name](Path(sys.argv[1]))).agg(["mean", "min", "max"])
        print(name, figures.round(4).to_string(), sep="\n", flush=True)

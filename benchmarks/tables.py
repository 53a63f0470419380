"""Default settings on public tables, against scikit-learn's models on the same rows, pooled.

Usage: OMP_NUM_THREADS=1 python benchmarks/tables.py DATA [PART ...]
The parts are bikes, bikes_by_time, wine, adult, bank, wisdm, heart, parkinsons and stroke. DATA holds more/{bank,wisdm}.csv.gz,
tables/{SeoulBikeData,winequality-white,adult}.csv,
heart/{cleveland,hungarian,switzerland,va}.csv (UCI Heart Disease with a header, and the target as
`disease`), heart/raw/processed.*.data as published, parkinsons/parkinsons_updrs.data and stroke/ist.csv.
"""

import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import feduq

SITES = ("cleveland", "hungarian", "switzerland", "va")
REPEATS = 5


def split(frame, share, seed):
    held = np.random.default_rng(seed).permutation(len(frame)) < round(share * len(frame))
    return frame[~held], frame[held]


def for_boosting(frame):
    """Words become categories. A date becomes what feduq makes of it: the day, the weekday and the month."""
    if "Date" in frame:
        dates = pd.to_datetime(frame["Date"], dayfirst=True)
        frame = frame.assign(Date=(dates - dates.min()).dt.days, weekday=dates.dt.day_of_week, month=dates.dt.month)
    return frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))


def beside_boosting(frame, target, task, **settings):
    """Five workers share four fifths of the rows. Boosting has them all in one place."""
    x, results, regression = for_boosting(frame.drop(columns=target)), [], task == "regression"
    for seed in range(REPEATS):
        train, test = split(frame, 0.2, seed)
        boosting = (HistGradientBoostingRegressor if regression else HistGradientBoostingClassifier)(random_state=seed)
        answers = boosting.fit(x.loc[train.index], train[target]).predict(x.loc[test.index])
        result = {
            "boosting": root_mean_squared_error(test[target], answers)
            if regression
            else np.mean(answers == test[target])
        }
        began = time.process_time()
        model = feduq.fit("auto", train, target=target, task=task, workers=5, seed=seed, **settings)
        seconds, run = time.process_time() - began, feduq.evaluate(model, test)
        result |= {"feduq": run["rmse" if regression else "accuracy"], "seconds": seconds, "coverage": run["coverage"]}
        if len(model.classes or ()) == 2:
            risks = {"feduq": model.predict(test).probabilities, "boosting": boosting.predict_proba(x.loc[test.index])}
            result |= {f"{name}, AUROC": roc_auc_score(test[target], own[:, 1]) for name, own in risks.items()}
        results.append(result)
    return pd.DataFrame(results)


def bikes(data, holdout_by="row"):
    """The test rows are random hours, and not later ones."""
    frame = pd.read_csv(data / "tables/SeoulBikeData.csv", encoding_errors="replace")
    return beside_boosting(frame, "Rented Bike Count", "regression", holdout_by=holdout_by)


def bikes_by_time(data):
    return bikes(data, holdout_by=None)


def wine(data):
    return beside_boosting(pd.read_csv(data / "tables/winequality-white.csv", sep=";"), "quality", "regression")


def adult(data):
    return beside_boosting(pd.read_csv(data / "tables/adult.csv", skipinitialspace=True), "income", "classification")


def bank(data):
    return beside_boosting(pd.read_csv(data / "more/bank.csv.gz"), "y", "classification")


def wisdm(data):
    return beside_boosting(pd.read_csv(data / "more/wisdm.csv.gz").drop(columns="user"), "class", "classification")


def stroke(data):
    frame, results = pd.read_csv(data / "stroke/ist.csv").drop(columns=["HOSPNUM", "dead_14_days"]), []
    target = "dead_or_dependent"
    x, y = for_boosting(frame.drop(columns=[target, "COUNTRY"])), frame[target] == "yes"
    for seed in range(REPEATS):
        train, test = split(frame, 0.2, seed)
        boosting = HistGradientBoostingClassifier(random_state=seed).fit(x.loc[train.index], y[train.index])
        model = feduq.fit("auto", train, target=target, worker_column="COUNTRY", seed=seed)
        risks = {"feduq": model.predict(test).probabilities, "boosting": boosting.predict_proba(x.loc[test.index])}
        result = {name: roc_auc_score(y[test.index], own[:, 1]) for name, own in risks.items()}
        results.append(result | {"age 500 marked": np.mean(model.predict(test.assign(AGE=500)).status == "unfamiliar")})
    return pd.DataFrame(results)


def heart(data):
    folder = data / "heart"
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


def parkinsons(data):
    """The test rows are new recordings of known patients."""
    frame, results = pd.read_csv(data / "parkinsons/parkinsons_updrs.data"), []
    features = [name for name in frame if name not in ("subject#", "motor_UPDRS", "total_UPDRS")]
    for seed in range(REPEATS):
        train, test = split(frame, 0.25, seed)
        error = (
            LinearRegression().fit(train[features], train["total_UPDRS"]).predict(test[features]) - test["total_UPDRS"]
        )
        model = feduq.fit(
            "auto",
            train,
            target="total_UPDRS",
            worker_column="subject#",
            ignore="motor_UPDRS",
            holdout_by="row",
            seed=seed,
        )
        run = feduq.evaluate(model, test)
        own = {"feduq": run["rmse"]} | {name: run[name] for name in ("coverage", "interval_width") if name in run}
        results.append(own | {"linear regression": np.sqrt(np.mean(error**2))})
    return pd.DataFrame(results)


PARTS = {part.__name__: part for part in (bikes, bikes_by_time, wine, adult, bank, wisdm, heart, parkinsons, stroke)}

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        figures = PARTS[name](Path(sys.argv[1])).agg(["mean", "std", "min", "max"])
        print(name, figures.round(4).to_string(), sep="\n", flush=True)

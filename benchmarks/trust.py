"""Whether the promises hold at each site, in each subgroup and for a rare outcome, with default settings.

Usage: python benchmarks/trust.py DATA [PART ...] [--repeats 20]
DATA holds stroke/ist.csv (the International Stroke Trial) and parkinsons/parkinsons_updrs.data. The parts are validate,
calibrate, subgroups, max_error, rare, parkinsons and gaps.
"""

import time
import warnings

import numpy as np
import pandas as pd
from run_parts import run_parts

import feduq

TARGETS = ("dead_or_dependent", "dead_14_days")
LARGE = 400  # rows of a country


def reading(target=TARGETS[0]):
    return {"target": target, "worker_column": "COUNTRY", "ignore": ["HOSPNUM", *set(TARGETS) - {target}]}


def stroke(data):
    return pd.read_csv(data / "stroke/ist.csv")


def fit_and_test(frame, seed, **settings):
    """Fit on a random four fifths of the rows. Return the figures on the others, and the warnings of the fit."""
    test = frame.sample(frac=0.2, random_state=seed)
    with warnings.catch_warnings(record=True, action="always") as said:
        predictor = feduq.fit("auto", frame.drop(test.index), seed=seed, **settings)
    return feduq.evaluate(predictor, test), [str(warning.message) for warning in said]


def validate(data, repeats):
    rows = []
    for seed in range(repeats):
        began = time.perf_counter()
        sites = feduq.validate("auto", data / "stroke/ist.csv", seed=seed, **reading()).to_frame().set_index("worker")
        seconds, sites = time.perf_counter() - began, sites[sites["rows"] >= LARGE]
        gaps = 100 * (sites["calibration.predicted"] - sites["calibration.observed"])
        aurocs = {"median AUROC": sites["auroc"].median(), "alone": sites["alone.auroc"].median()}
        rows.append(
            {"seconds": seconds, "countries": len(sites), **aurocs, "gap, Sweden": gaps["SWED"], "UK": gaps["UK"]}
        )
    return pd.DataFrame(rows).agg(["mean", "min", "max"])


def calibrate(data, repeats):
    """Each large country is left out, calibrates on 200 random rows, and is judged on its others."""
    frame, rows = stroke(data), []
    for country, own in frame.groupby("COUNTRY"):
        if len(own) < LARGE:
            continue
        predictor = feduq.fit("auto", frame[frame["COUNTRY"] != country], **reading())
        truth, before = (own[TARGETS[0]] == "yes").to_numpy(), predictor.predict(own)
        for draw in range(10 * repeats):
            order = np.random.default_rng(draw).permutation(len(own))
            began = time.perf_counter()
            calibrated = feduq.calibrate(predictor, own.iloc[order[:200]])
            seconds, rest = time.perf_counter() - began, order[200:]
            for name, p in (("before", before), ("after", calibrated.predict(own))):
                covered = {label: p.sets[rest, k][truth[rest] == k].mean() for k, label in enumerate(predictor.classes)}
                gap = abs(p.probabilities[rest, 1].mean() - truth[rest].mean())
                flagged = np.mean(p.status[rest] == "unfamiliar")
                rows.append(
                    {"model": name, "country": country, **covered, "gap": gap, "flagged": flagged, "s": seconds}
                )
    means = pd.DataFrame(rows).groupby(["model", "country"]).mean()
    return means.groupby("model").agg(["mean", "min", "max"]).T


def subgroups(data, repeats):
    frame, rows = stroke(data), []
    for seed in range(repeats):
        test = frame.sample(frac=0.2, random_state=seed)
        ages = pd.cut(test["AGE"], [0, 65, 80, 200], right=False).astype(str)
        for name, given in (("without", None), ("with", ["SEX", "AGE:65:80"])):
            predictor = feduq.fit("auto", frame.drop(test.index), seed=seed, subgroups=given, **reading())
            sets = predictor.predict(test).sets
            covered = pd.Series(sets[np.arange(len(test)), (test[TARGETS[0]] == "yes").astype(int)], test.index)
            cells = pd.concat([covered.groupby([by, test[TARGETS[0]]]).mean() for by in (test["SEX"], ages)])
            more = {"set size": sets.sum(1).mean(), "held out": predictor.config["calibration_share"]}
            rows.append({"subgroups": name, **{" ".join(key): value for key, value in cells.items()}, **more})
    return pd.DataFrame(rows).groupby("subgroups").mean().T


def max_error(data, repeats):
    frame, rows = stroke(data), []
    for seed in range(repeats):
        for cap in (None, 0.15):
            run, _ = fit_and_test(frame, seed, max_error=cap, **reading())
            own = {
                f"{name} {label}": c[name] for label, c in run["classes"].items() for name in ("ok_share", "ok_error")
            }
            kept = all((c["ok_error"] or 0) <= 0.15 for c in run["classes"].values())
            ok = run["status"]["ok"]
            rows.append({"max_error": str(cap), "ok": ok["share"], "wrong": 1 - ok["accuracy"], **own, "kept": kept})
    return pd.DataFrame(rows).set_index("max_error").astype(float).groupby("max_error").agg(["mean", "min", "max"]).T


def rare(data, repeats):
    frame, rows = stroke(data), []
    for seed in range(repeats):
        for name, more in {
            "default": {},
            "sensitivity": {"sensitivity": 0.8},
            "weighted": {"class_weight": "balanced"},
        }.items():
            run, said = fit_and_test(frame, seed, **reading(TARGETS[1]), **more)
            gap = 100 * (run["calibration"]["predicted"] - run["calibration"]["observed"])
            warns = any(
                words in text for text in said for words in ("commonest class", "never predicts", "seldom finds")
            )
            found = {"deaths found": run["classes"]["yes"]["recall"], "specificity": run["classes"]["no"]["recall"]}
            rows.append({"run": name, "warns": float(warns), **found, "gap": gap, "absolute gap": abs(gap)})
    return pd.DataFrame(rows).groupby("run").agg(["mean", "min", "max"]).T


def parkinsons(data, repeats):
    """New patients are the test rows. `fit` judges by its held-out patients, and the report by the test rows."""
    frame, rows = pd.read_csv(data / "parkinsons/parkinsons_updrs.data"), []
    settings = {"target": "total_UPDRS", "ignore": "motor_UPDRS", "group": "subject#"}
    for seed in range(repeats):
        with warnings.catch_warnings(record=True, action="always") as said:
            (run,) = feduq.compare("auto", frame, methods="global", seed=seed, **settings).runs
            reported = len(said)
            feduq.fit("auto", frame, seed=seed, **settings)
        warns = [
            any("answering the mean" in str(w.message) for w in part) for part in (said[:reported], said[reported:])
        ]
        figures = {"RMSE": run["rmse"], "of the mean": run["baseline"]["rmse"]}
        rows.append(
            {
                **figures,
                "loses": run["rmse"] >= run["baseline"]["rmse"],
                "report warns": warns[0],
                "fit warns": warns[1],
            }
        )
    return pd.DataFrame(rows).mean()


def gaps(data, repeats):
    """200 rows of 100 random columns, with 0.4% of the cells empty."""

    def table(rows, seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(rows, 100))
        return pd.DataFrame(np.where(rng.random(x.shape) < 0.004, np.nan, x)).add_prefix("c").assign(y=x[:, 0] > 0)

    fits = (feduq.fit("auto", table(200, seed), target="y", workers=2, seed=seed) for seed in range(5 * repeats))
    flagged = [np.mean(own.predict(table(1000, 10_000 + n)).status == "unfamiliar") for n, own in enumerate(fits)]
    return pd.Series(flagged, name="false alarms").agg(["mean", "sem"])


if __name__ == "__main__":
    run_parts(__doc__, (validate, calibrate, subgroups, max_error, rare, parkinsons, gaps), repeats=20)

"""Survival with default settings: real cohorts beside a pooled Cox model, and made-up ones with a known truth.

Usage: python benchmarks/survival.py DATA [PART ...]
DATA holds survival/support2.csv (SUPPORT, Knaus et al. 1995) and survival/lung.csv (Loprinzi et al. 1994). Every figure
is counted from `predict`, on rows that did not train. It needs scikit-survival.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv

import feduq


def beside_cox(frame, time, event, worker, splits, **settings):
    """The workers' column is an input of neither model. Cox gets a mean and an indicator for each gap."""
    x = pd.get_dummies(frame.drop(columns=[time, event, worker]), drop_first=True, dtype=float)
    x = x.join(x.loc[:, x.isna().mean() > 0.02].isna().add_suffix(" gap").astype(float))
    for seed in range(splits):
        held = np.random.default_rng(seed).permutation(len(frame)) < len(frame) / 4
        train, test, z = frame[~held], frame[held], ((x - x[~held].mean()) / x[~held].std()).fillna(0)
        cox = CoxPHSurvivalAnalysis(alpha=0.1).fit(z[~held], Surv.from_arrays(train[event], train[time]))
        model = feduq.fit("auto", train, target=time, event=event, worker_column=worker, seed=seed, **settings)
        score = partial(concordance_index_censored, test[event].astype(bool), test[time])
        yield {"feduq": score(model.predict(test).risk)[0], "pooled Cox": score(cox.predict(z[held]))[0]}


def support(data, **settings):
    return beside_cox(pd.read_csv(data / "survival/support2.csv"), "d.time", "death", "dzgroup", 3, **settings)


def lung(data, **settings):
    frame = pd.read_csv(data / "survival/lung.csv").dropna(subset="inst")
    return beside_cox(frame, "time", "status", "inst", 20, **settings)


def cohort(rows, rng, censoring):
    """Weibull times whose hazard follows three inputs. `censoring` gives each end of follow-up from the hazard."""
    x = rng.normal(size=(rows, 5))
    hazard = 0.5 * np.exp(0.8 * x[:, 0] + 0.5 * np.abs(x[:, 1]) - 0.4 * x[:, 2] - 0.4)
    time, end = (rng.exponential(size=rows) / hazard) ** (1 / 1.3), censoring(hazard)
    frame = pd.DataFrame(x).add_prefix("x").assign(time=np.minimum(time, end), event=time <= end)
    return frame, time <= 1.5, 1 - np.exp(-hazard * 1.5**1.3)


def made_up(data, sites):
    """Four sites of 1,500 rows with a horizon of 1.5, judged on 20,000 new rows by their true times."""
    for seed in range(5):
        rng = np.random.default_rng(seed)
        train = [cohort(1500, rng, partial(own, rng))[0] for own in sites]
        new, truth, risk = cohort(20_000, rng, lambda hazard: np.inf)
        answers = feduq.fit("auto", train, target="time", event="event", horizon=1.5, seed=seed).predict(new)
        yield {
            "censored": 1 - pd.concat(train)["event"].mean(),
            "coverage of events": answers.sets[truth, 1].mean(),
            "coverage of the others": answers.sets[~truth, 0].mean(),
            "ok": np.mean(ok := answers.status == "ok"),
            "wrong among those": np.mean((answers.labels != truth)[ok]),
            "mean risk less the true one": np.mean(answers.risk - risk),
            "its size": abs(np.mean(answers.risk - risk)),
            "mean error of a risk": np.mean(np.abs(answers.risk - risk)),
        }


def until(longest):
    return lambda rng, hazard: rng.uniform(0, longest, len(hazard))


def by_hazard(rng, hazard):
    """The sickest are lost first."""
    return (rng.exponential(size=len(hazard)) / hazard) ** (1 / 1.3)


PARTS = {"support": support, "lung": lung, "even": partial(made_up, sites=[until(3.2)] * 4)}
PARTS["short"] = partial(made_up, sites=[until(0.6), *[until(5)] * 3])
PARTS["dependent"] = partial(made_up, sites=[by_hazard] * 4)

if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    for name in sys.argv[2:] or PARTS:
        runs = pd.DataFrame(PARTS[name](Path(sys.argv[1])))
        print(name, runs.agg(["mean", "min", "max"]).T.round(4).to_string(), sep="\n", flush=True)

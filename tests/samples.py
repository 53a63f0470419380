"""Small data sets and networks that the tests share."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from feduq.jobs.setup import set_up
from feduq.methods.registry import METHODS
from feduq.planning.arguments import check_arguments
from feduq.planning.datasets import read_datasets, split_rows

TRAINING_METHODS = [name for name in METHODS if name != "one-round"]  # those that have rounds
PLAIN_SGD = {"momentum": 0, "weight_decay": 0, "lr_schedule": "constant", "calibration_share": 0}
SCHEMA = """\
classes = ["ill", "gesünder"]

[columns]
age = [20, 90]
weight = [40, 120]
smoker = ["Never", "früher", "daily"]
seen = [2021-01-01, 2023-09-28]
"""  # of `patients`


def reference_epsilon(history, delta=1e-5):
    """dp-accounting's ε for the `noise` of a run."""
    import dp_accounting as dp

    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    for noise in history:
        accountant.compose(
            dp.PoissonSampledDpEvent(noise["rate"], dp.GaussianDpEvent(noise["multiplier"])), noise["steps"]
        )
    return accountant.get_epsilon(delta)


def blobs(rows, classes=3, features=4, seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % classes
    centres = 3 * np.eye(max(classes, features))[:classes, :features]
    return (centres[y] + spread * rng.standard_normal((rows, features))).astype("f"), y


def sites(*sizes, **options):
    return [blobs(size, seed=seed, **options) for seed, size in enumerate(sizes)]


def images(rows, side=8, channels=(), seed=0):
    rng = np.random.default_rng(seed)
    y = np.arange(rows) % 2
    x = rng.integers(0, 100, (rows, side, side, *channels))
    x[y == 1, : side // 2] += 150
    return x.astype(np.uint8), y


def net(dropout=0.3):
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(dropout), nn.Linear(8, 3))


def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def fixed(factory, seed=0):
    """A factory whose weights the test knows too."""

    def make():
        torch.manual_seed(seed)
        return factory()

    return make


def coordinator(model, data, **settings):
    arguments = check_arguments("fit", model, data, {"calibration_share": 0, **settings})
    worker_rows, _ = split_rows(
        read_datasets(data, None, None, arguments.settings), arguments.settings, needs_test_rows=False
    )
    return set_up(arguments, arguments.settings, worker_rows).coordinator


def assert_same_weights(a, b, **tolerance):
    torch.testing.assert_close(dict(a), dict(b), **(tolerance or {"rtol": 1e-4, "atol": 1e-5}))


def leaves(value, path=""):
    """The numbers and texts in nested dicts and lists, by their path."""
    parts = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else None
    if parts is None:
        return {path: value}
    return {name: leaf for key, part in parts for name, leaf in leaves(part, f"{path}.{key}").items()}


def assert_same_figures(got, expected, **tolerance):
    assert leaves(got) == pytest.approx(leaves(expected), **tolerance)


def risks(rows, seed=0, shift=0.0, site="a"):
    """A table whose outcome has a known risk. `shift` moves its log-odds, and the dose."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"marker": rng.normal(size=rows), "age": rng.integers(20, 90, rows), "noise": rng.normal(size=rows)}
    )
    frame["sex"] = rng.choice(["F", "M"], rows)
    risk = 1 / (1 + np.exp(-2 * frame["marker"] - (frame["age"] - 55) / 15 - shift))
    frame["dose"] = 10 * frame["marker"] + 5 * shift + rng.normal(size=rows) * np.where(frame["sex"] == "F", 1, 4)
    return frame.assign(site=site, outcome=np.where(rng.random(rows) < risk, "yes", "no"))


OUTCOME = {"target": "outcome", "ignore": ["dose", "site"], "rounds": 30, "local_steps": 2}  # of `risks`
DOSE = {"target": "dose", "ignore": ["outcome", "site"], "rounds": 30, "local_steps": 2}


def patients(rows, seed=0):
    """A table with every kind of column. The label follows weight and smoking."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": rng.integers(20, 90, rows),
            "weight": rng.normal(75, 12, rows).round(1),
            "income": rng.uniform(900, 9000, rows).round(2),
            "smoker": rng.choice(["never", "früher", "daily"], rows),
            "seen": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(0, 900, rows), "D"),
        }
    )
    frame["outcome"] = np.where(frame["weight"] + 15 * (frame["smoker"] == "daily") > 80, "ill", "gesünder")
    frame.loc[::7, "income"] = np.nan
    return frame


def renyi_epsilon(history, order, delta=1e-5):
    """The ε that dp-accounting finds from the Rényi divergence of one order."""
    import dp_accounting as dp

    accountant = dp.rdp.RdpAccountant([order])
    for noise in history:
        accountant.compose(
            dp.PoissonSampledDpEvent(noise["rate"], dp.GaussianDpEvent(noise["multiplier"])), noise["steps"]
        )
    return accountant.get_epsilon(delta)


def follow_up(rows, seed, longest=900, factor=1):
    """Return a table of censored times, whether each row's event truly came by day 300, and the chance of that."""
    rng = np.random.default_rng(seed)
    age, ward = rng.normal(size=rows), rng.choice(["east", "west"], rows)
    hazard = factor * np.exp(age + 0.6 * (ward == "west")) / 600
    time, end = rng.exponential(1 / hazard), rng.uniform(0, longest, rows)
    frame = pd.DataFrame({"age": age, "ward": ward, "days": np.minimum(time, end), "died": 1 * (time <= end)})
    return frame, time <= 300, 1 - np.exp(-300 * hazard)


def clinic(rows, seed):
    """Patients whose `score`, and so their being `ill`, rises with their age and with `pain`, coded 1 to 4."""
    rng = np.random.default_rng(seed)
    age, pain = rng.integers(30, 80, rows), rng.integers(1, 5, rows)
    score = age + 5 * pain + rng.normal(0, 8, rows)
    return pd.DataFrame({"age": age, "pain": pain, "score": score.clip(1), "ill": (score > 67).astype(int)})

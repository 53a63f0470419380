"""Whether a heart hospital that has reversed its outcome, or codes `cp` from 0 to 3, is named.

Usage: python benchmarks/site_coding.py DATA_FOLDER [simulated] [published] [real]
The folder holds cleveland.csv, hungarian.csv, switzerland.csv and va.csv of the UCI heart data, with the target
`disease`. `real` starts a process for each site on loopback, and needs nginx and the extra dev.
"""

import re
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import pandas as pd

import feduq

sys.path.insert(0, str(Path(__file__).absolute().parents[1] / "tests"))

HOSPITALS, SEEDS = ("cleveland", "hungarian", "switzerland", "va"), 20
MISCODINGS = {
    "reversed": lambda table: table.assign(disease=table.disease.map({"yes": "no", "no": "yes"})),
    "shifted": lambda table: table.assign(cp=table.cp - 1),
}
CASES = [(None, None), *product(MISCODINGS, HOSPITALS)]


def tables(data, miscoding=None, hospital=None):
    published = {name: pd.read_csv(data / f"{name}.csv", na_values="?") for name in HOSPITALS}
    return published | ({hospital: MISCODINGS[miscoding](published[hospital])} if hospital else {})


def named(*data, **settings):
    """Fit a model, and return the miscoding and the site of each warning about one."""
    with warnings.catch_warnings(record=True, action="always") as said:
        feduq.fit("auto", *data, target="disease", **settings)
    found = (re.match(r"At (\w+), .* (reversed|shifted)", str(own.message)) for own in said)
    return [(own[2], own[1]) for own in found if own]


def show(how, case, found):
    right = found == ([case] if case[0] else [])
    print(f"{how}, {' at '.join(case) if case[0] else 'as published'}: {'right' if right else found}", flush=True)


def simulated(data):
    for case, secure in product(CASES, (False, True)):
        own = tables(data, *case)
        show(f"A table each, secure {secure}", case, named(own, secure=secure))
        joined = pd.concat(table.assign(hospital=name) for name, table in own.items())
        show(f"worker_column, secure {secure}", case, named(joined, worker_column="hospital", secure=secure))


def published(data):
    files = [data / f"{name}.csv" for name in HOSPITALS]
    for secure in (False, True):
        warned = sum(bool(named(files, secure=secure, seed=seed)) for seed in range(SEEDS))
        print(f"As published, secure {secure}: a warning in {warned} of {SEEDS} seeds", flush=True)


def real(data):
    """The warnings come before training, so one round is enough. Sites read their files anew for each job."""
    from deploy.cluster import Cluster

    import feduq.deploy  # noqa: F401  (turns Flower's telemetry off)

    def write(home, case):
        for name, table in tables(data, *case).items():
            table.to_csv(home / f"{name}.csv", index=False)

    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home))
        try:
            write(cluster.home, CASES[0])
            cluster.coordinator()
            for name in HOSPITALS:
                cluster.join(name)
                cluster.worker(name, f"{name}.csv")
            for name in HOSPITALS:
                cluster.hear(name, "Connected")
            for case, secure in product(CASES, (False, True)):
                write(cluster.home, case)
                found = named(federation=cluster.fed, secure=secure, method="global", rounds=1)
                show(f"Real sites, secure {secure}", case, found)
        finally:
            cluster.close()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simulated, published, real)}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]).absolute())

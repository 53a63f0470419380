"""Masked sums across real sites on loopback: agreement with the unmasked job, and what the masks cost.

Usage: python benchmarks/secure_aggregation.py DATA_FOLDER [agreement] [cost]
The folder is that of benchmarks/deployment.py. It needs nginx and the extra dev.
"""

import json
import sys
import tempfile
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
from deployment import HOSPITALS, Cluster

import feduq

ROUNDS, PASSES = 8, 2


@contextmanager
def federation(names):
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home))
        try:
            for name in names:
                cluster.join(name)
            cluster.deploy("roster", cluster.fed)
            cluster.coordinator()
            yield cluster
        finally:
            cluster.close()


def start(cluster, files, *options):
    for name, file in files.items():
        if name in cluster.processes:
            cluster.stop(name)
        cluster.worker(name, file, *options)
    for name in files:
        cluster.hear(name, "Connected")


def agreement(data):
    files = {name: data / f"{name}.csv" for name in HOSPITALS}
    rows, answers = pd.concat(map(pd.read_csv, files.values())), []
    with federation(files) as cluster:
        start(cluster, files, "--min-rows", 1)  # sites that pin the roster would draw a split of their own
        for secure in (False, True):
            job = {"target": "disease", "method": "swag", "secure": secure}
            answers.append(feduq.fit("auto", federation=cluster.fed, **job).predict(rows))
    plain, masked = answers
    gap, same = np.abs(plain.probabilities - masked.probabilities).max(), (plain.status == masked.status).sum()
    print(f"swag: largest gap in probability {gap:.1e}; the same status in {same} of {len(rows)} rows")


def rounds(cluster, name, secure):
    """The seconds between one site's replies to rounds of one step, and the bytes of a reply."""
    job = {"target": "disease", "rounds": ROUNDS, "local_steps": 1, "hidden": (1024, 1024), "calibration_share": 0}
    predictor = feduq.fit("mlp", federation=cluster.fed, secure=secure, **job)
    entries = map(json.loads, (cluster.home / name / "audit.jsonl").read_text().splitlines())
    entries = [entry for entry in entries if entry["asked"]["train"]][-ROUNDS:]
    weights = sum(tensor.numel() for tensor in predictor.state_dicts()[0].values())
    seconds = np.diff([datetime.fromisoformat(entry["time"]).timestamp() for entry in entries])
    return [{"secure": secure, "weights": weights, "seconds": own, "bytes": entries[-1]["bytes"]} for own in seconds]


def cost(data):
    """The sites pin no roster here, so that the same processes can take both kinds of job in turn."""
    files = {f"copy-{number}": data / "cleveland.csv" for number in range(10)}
    with federation(files) as cluster:
        start(cluster, files, "--min-rows", 1)
        timed = [row for secure in (False, True) * PASSES for row in rounds(cluster, "copy-0", secure)]
    medians = pd.DataFrame(timed).groupby("secure").median()
    print(medians, (medians.loc[True] / medians.loc[False]).round(3), sep="\n")


if __name__ == "__main__":
    for part in sys.argv[2:] or ("agreement", "cost"):
        {"agreement": agreement, "cost": cost}[part](Path(sys.argv[1]).absolute())

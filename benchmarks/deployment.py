"""Real sites on loopback, each a process of its own: agreement with the simulation, and what a round costs.

Usage: python benchmarks/deployment.py DATA_FOLDER [agreement] [cost]
The folder holds cleveland.csv, hungarian.csv and va.csv of the UCI heart data, with the target `disease`.
It needs nginx and the extra dev.
"""

import json
import sys
import tempfile
import time
from datetime import datetime
from pathlib import Path

import numpy as np
import psutil

import feduq

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from deploy.cluster import Cluster

HOSPITALS = ("cleveland", "hungarian", "va")
SAME = {"target": "disease", "engine": "loop", "precision": "float32"}
ROUNDS = 15


def add_sites(cluster, files):
    for name, file in files.items():
        cluster.join(name)
        cluster.worker(name, file, "--min-rows", 1)
    for name in files:
        cluster.hear(name, "Connected")


def agreement(cluster, files, new):
    for method in ("swag", "global-ensemble"):
        began = time.perf_counter()
        real = feduq.fit("auto", federation=cluster.fed, method=method, **SAME)
        seconds, simulated = time.perf_counter() - began, feduq.fit("auto", files, method=method, **SAME)
        gap = np.abs(real.predict(new).probabilities - simulated.predict(new).probabilities).max()
        print(f"{method}: {real.config['rounds']} rounds in {seconds:.0f} s, largest gap in probability {gap:.1e}")


def cpu_seconds(cluster):
    children = psutil.Process(cluster.processes["coordinator"].pid).children(recursive=True)
    return np.array([sum(sum(child.cpu_times()[:2]) for child in children), time.process_time()])


def round_cost(cluster, sites, hidden):
    """A round's whole length, from one site's audit log. Its training is one step, and is not subtracted."""
    audit = cluster.home / "va/audit.jsonl"
    earlier, before = len(audit.read_text().splitlines()) if audit.exists() else 0, cpu_seconds(cluster)
    predictor = feduq.fit("mlp", federation=cluster.fed, rounds=ROUNDS, local_steps=1, hidden=hidden, **SAME)
    entries = [json.loads(line) for line in audit.read_text().splitlines()[earlier:]]
    link, job = (cpu_seconds(cluster) - before) / len(entries) / sites
    entries = [entry for entry in entries if entry["asked"]["train"]][-ROUNDS:]
    median = np.median(np.diff([datetime.fromisoformat(entry["time"]).timestamp() for entry in entries]))
    weights = sum(tensor.numel() for tensor in predictor.state_dicts()[0].values())
    print(
        f"{sites} sites, {weights:,} weights, {entries[-1]['bytes']:,} bytes a reply: median round {median:.2f} s;",
        end=" ",
    )
    print(f"CPU for a site and exchange: {1000 * link:.0f} ms in nginx and the link, {1000 * job:.0f} ms in the job")


def idle_cost(cluster, sites):
    time.sleep(5)
    before = cpu_seconds(cluster)
    time.sleep(10)
    print(f"{sites} idle sites: {100 * (cpu_seconds(cluster) - before)[0] / sites:.1f} ms of CPU a second for each")


def cost(cluster, file):
    round_cost(cluster, 3, (128, 128))
    add_sites(cluster, {f"copy-{number}": file for number in range(7)})
    round_cost(cluster, 10, (128, 128))
    round_cost(cluster, 10, (4096, 256))
    idle_cost(cluster, 10)


if __name__ == "__main__":
    data, parts = Path(sys.argv[1]).absolute(), sys.argv[2:] or ("agreement", "cost")
    files = {name: data / f"{name}.csv" for name in HOSPITALS}
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home))
        try:
            cluster.coordinator()
            add_sites(cluster, files)
            if "agreement" in parts:
                agreement(cluster, files, files["cleveland"])
            if "cost" in parts:
                cost(cluster, files["va"])
        finally:
            cluster.close()

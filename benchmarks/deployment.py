"""Real sites on loopback, each a process of its own: agreement with the simulation, and what a job costs.

Usage: python benchmarks/deployment.py DATA_FOLDER [agreement] [cost] [thirty] [large]
The folder holds cleveland.csv, hungarian.csv and va.csv of the UCI heart data, with the target `disease`.
It needs nginx and the extra dev. `large` needs about 16 GB of memory.
"""

import json
import os
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import feduq
import feduq.deploy  # turns Flower's telemetry off

ROOT = Path(__file__).absolute().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from deploy.cluster import Cluster  # noqa: E402
from flwr.supercore.protobuf.client import ProtobufClient  # noqa: E402

HOSPITALS = ("cleveland", "hungarian", "va")
SAME = {"target": "disease", "engine": "loop", "precision": "float32"}
ROUNDS = 12
SMALL, MEDIUM, LARGE = (128, 128), (4096, 256), (5470, 5470)  # hidden layers
CALL = ProtobufClient._unary_unary


def note_calls(path):
    """Have this process write down the time of each of its calls to the link."""

    def noted(*arguments, **keywords):
        with path.open("a") as file:
            print(time.time(), file=file)
        return CALL(*arguments, **keywords)

    ProtobufClient._unary_unary = noted


@contextmanager
def federation(files):
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home), partial(note_calls, Path(home, "calls")))
        cluster.prepare()
        try:
            cluster.coordinator()
            add_sites(cluster, files)
            yield cluster
        finally:
            cluster.close()


def add_sites(cluster, files):
    for name, file in files.items():
        cluster.join(name)
        cluster.worker(name, file, "--min-rows", 1)
    for name in files:
        cluster.hear(name, "Connected")


def hospitals(data):
    return {name: data / f"{name}.csv" for name in HOSPITALS}


def copies(data, count):
    return {f"copy-{number}": data / "va.csv" for number in range(count)}


def agreement(data):
    files, new = hospitals(data), data / "cleveland.csv"
    with federation(files) as cluster:
        for method in ("swag", "global-ensemble"):
            began = time.perf_counter()
            real = feduq.fit("auto", federation=cluster.fed, method=method, **SAME)
            seconds, simulated = time.perf_counter() - began, feduq.fit("auto", files, method=method, **SAME)
            gap = np.abs(real.predict(new).probabilities - simulated.predict(new).probabilities).max()
            print(f"{method}: {real.config['rounds']} rounds in {seconds:.0f} s, largest gap in probability {gap:.1e}")


def link_seconds(cluster):
    """The CPU time of nginx and the link so far."""
    children = psutil.Process(cluster.processes["coordinator"].pid).children(recursive=True)
    return sum(sum(child.cpu_times()[:2]) for child in children)


def job(cluster, hidden):
    """Run a job, and return its figures. Rounds are timed in one site's audit log, with their one step of training."""
    sites, audit = len(cluster.processes) - 1, cluster.home / "va/audit.jsonl"
    earlier, before = len(audit.read_text().splitlines()) if audit.exists() else 0, link_seconds(cluster)
    began = time.perf_counter()
    feduq.fit("mlp", federation=cluster.fed, rounds=ROUNDS, local_steps=1, hidden=hidden, **SAME)
    seconds, link = time.perf_counter() - began, link_seconds(cluster) - before
    entries = [json.loads(line) for line in audit.read_text().splitlines()[earlier:]]
    entries = [entry for entry in entries if entry["asked"]["train"]][-ROUNDS:]
    times = [datetime.fromisoformat(entry["time"]).timestamp() for entry in entries]
    calls = sum(times[0] < float(at) <= times[-1] for at in (cluster.home / "calls").read_text().split())
    return {
        "sites": sites,
        "upload in kB": entries[-1]["bytes"] / 1000,
        "median round in s": np.median(np.diff(times)),
        "calls for a site and round": calls / (ROUNDS - 1) / sites,
        "job in s": seconds,
        "link's CPU for the job in s": link,
    }


def show(title, figures):
    print(f"{title}: " + ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)


def idle_cost(cluster):
    before = link_seconds(cluster)
    time.sleep(10)
    each = 100 * (link_seconds(cluster) - before) / (len(cluster.processes) - 1)
    show("idle", {"link's CPU for a site in ms a second": each})


def cost(data):
    with federation(hospitals(data)) as cluster:
        show("cost", job(cluster, SMALL))
        add_sites(cluster, copies(data, 7))
        show("cost", job(cluster, SMALL))
        show("cost", job(cluster, MEDIUM))


def thirty(data):
    with federation(hospitals(data) | copies(data, 27)) as cluster:
        show("thirty", job(cluster, SMALL))
        print(f"{len(list(cluster.home.glob('*/models/*')))} sites have the model")
        idle_cost(cluster)


def large(data):
    """`swag` with 30 million weights and its ten draws. The job is a fresh process, so its peak memory is its own."""
    with federation(hospitals(data)) as cluster:
        options = {"federation": cluster.fed, "target": "disease", "method": "swag", "out": cluster.home / "model"}
        options |= {"hidden": ",".join(map(str, LARGE)), "rounds": 2, "local-steps": 1, "swag-steps": 2}
        command = [sys.executable, "-m", "feduq", "fit", *(f"--{name}={value}" for name, value in options.items())]
        began = time.perf_counter()
        _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ), 0)
        assert status == 0
        seconds, stored = time.perf_counter() - began, cluster.home.glob("*/models/*/weights.safetensors")
        figures = {"job in s": seconds, "job's peak memory in GB": usage.ru_maxrss * 1024 / 1e9}
        link = psutil.Process(cluster.processes["coordinator"].pid).children()
        figures["link's in GB"] = max(peak_memory(child.pid) for child in link)
        figures["a site's in GB"] = max(peak_memory(cluster.processes[name].pid) for name in HOSPITALS)
        show("large", figures)
        print("The sites' copies of the model, in GB:", *(f"{path.stat().st_size / 1e9:.2f}" for path in stored))


def peak_memory(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)  # these jobs are too short to learn
    parts = {part.__name__: part for part in (agreement, cost, thirty, large)}
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]).absolute())

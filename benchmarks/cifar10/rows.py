"""Compute some rows of a CIFAR-10 table, and put them into its results file beside the rows that it has.

Usage: python benchmarks/cifar10/rows.py CONFIG.toml RESULTS.json CHECKPOINTS METHOD [METHOD ...]
A method's figures do not depend on which others run with it, so a table can be shared out among cores. Only the
workers' gains need local-ensemble in the same call. The rows' train_seconds are seconds of CPU time, which other jobs
on the machine change little; on a GPU, use `feduq compare`. Each row names its `machine`, since `auto` picks the
precision by the processor.
"""

import fcntl
import json
import sys
import time
import tomllib
from pathlib import Path
from unittest.mock import patch

import torch

import feduq
from feduq.atomic_write import write_whole

PER_CALL = ("methods", "engine", "precision")


def compute(config, checkpoints, methods):
    sets = [config.pop(name) for name in ("model", "train", "test", "ood")]
    with patch("time.perf_counter", time.process_time):
        comparison = feduq.compare(*sets, methods=methods, resume=checkpoints, **config)
    comparison.save(f"{checkpoints}-results", overwrite=True)
    results = json.loads(Path(f"{checkpoints}-results/results.json").read_text().replace(f"{Path.cwd()}/", ""))
    used = {name: results["config"].pop(name) for name in PER_CALL}
    cpu = f"{torch.cpu.get_capabilities()['cpu_name']}, {torch.backends.cpu.get_cpu_capability()}"
    machine = {"cpu": cpu, "engine": used["engine"], "precision": used["precision"]}
    return results | {"runs": [run | {"machine": machine} for run in results["runs"]]}


def add(path, new):
    old = json.loads(path.read_text()) if path.exists() else new
    if old["config"] != new["config"]:
        sys.exit(f"{path} holds rows of another config. Name another file.")
    runs = {(run["method"], run["seed"]): run for run in old["runs"] + new["runs"]}
    write_whole(path, (json.dumps(new | {"runs": list(runs.values())}, indent=1) + "\n").encode())


if __name__ == "__main__":
    config, results, checkpoints, *methods = sys.argv[1:]
    rows = compute(tomllib.loads(Path(config).read_text()), checkpoints, methods)
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        add(Path(results), rows)

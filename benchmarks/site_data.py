"""What real sites do with their files: a site's own model, a file that grows, and a comparison on held-back rows.

Usage: python benchmarks/site_data.py DATA_FOLDER
The folder holds cleveland.csv, hungarian.csv and va.csv of the UCI heart data, with the target `disease`.
Each site is a process on loopback. It needs nginx and the extra dev.
"""

import json
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).absolute().parents[1] / "tests"))
from deploy.cluster import Cluster
from deploy.pauses import pause_in_rounds

HOSPITALS = ("cleveland", "hungarian", "va")
JOB = ("--target", "disease", "--engine", "loop", "--precision", "float32")
FIGURES = ("rows", "accuracy", "nll", "brier", "auroc", "ece", "coverage", "set_size")


def run(cluster, *arguments):
    cluster.start("job", *arguments)
    assert cluster.wait("job") == 0, cluster.log("job")


def start_workers(cluster, *options, names=HOSPITALS):
    for name in names:
        if name in cluster.processes:
            cluster.stop(name, signal.SIGKILL)
        cluster.worker(name, f"{name}.csv", *options)
    for name in names:
        cluster.hear(name, "Connected")


def own_model_and_growth(cluster):
    home, fit = cluster.home, ("fit", "--federation", cluster.fed, *JOB, "--rounds", 20)
    start_workers(cluster, "--missing", "chol:0")
    run(cluster, *fit, "--out", "unbroken")
    (own,) = (home / "va/models").iterdir()
    for name, model in {"own": [own], "spelt": ["unbroken", "--missing", "chol:0"], "unspelt": ["unbroken"]}.items():
        run(cluster, "predict", model[0], "va.csv", *model[1:], "--out", f"{name}.csv")
    answers = {name: pd.read_csv(home / f"{name}.csv") for name in ("own", "spelt", "unspelt")}
    print("The site's predict equals that with --missing spelt out:", answers["own"].equals(answers["spelt"]))
    print("Labels that differ without it:", (answers["own"]["prediction"] != answers["unspelt"]["prediction"]).sum())

    cluster.start("job", *fit, "--out", "grown", prepare=partial(pause_in_rounds, [5]))
    cluster.hear("job", "Pausing")
    before = (home / "va.csv").read_text()
    (home / "va.csv").write_text(before + "".join((home / "cleveland.csv").read_text().splitlines(True)[1:41]))
    start_workers(cluster, "--missing", "chol:0", names=["va"])
    cluster.send("job", signal.SIGCONT)
    assert cluster.wait("job") == 0, cluster.log("job")
    weights = [(home / name / "weights.safetensors").read_bytes() for name in ("unbroken", "grown")]
    print("After 40 new rows and a kill in round 6, the weights are the same bytes:", weights[0] == weights[1])
    run(cluster, *fit, "--method", "global", "--out", "next")
    print(
        "Rows of the two jobs:",
        [json.loads((home / o / "model.json").read_text())["workers"] for o in ("grown", "next")],
    )
    (home / "va.csv").write_text(before)


def comparison(cluster):
    job = "compare", *JOB, "--rounds", 20, "--methods", "global,swag,cross-ensemble"
    run(cluster, *job, *(word for name in HOSPITALS for word in ("--train", f"{name}.csv")), "--out", "simulated")
    simulated = figures(cluster.home / "simulated")
    print(f"Simulation\n{simulated}")
    for min_rows, masks in ((1, "--secure"), (1, "--no-secure"), (5, "--secure")):
        start_workers(cluster, "--min-rows", min_rows)
        run(cluster, *job, "--federation", cluster.fed, masks, "--out", "real", "--overwrite")
        print(f"Largest differences at sites, --min-rows {min_rows} {masks}:")
        print((figures(cluster.home / "real") - simulated).abs().max().map("{:.1g}".format).to_dict())


def figures(folder):
    return pd.read_csv(folder / "results.csv", index_col="method")[list(FIGURES)]


def main(data):
    with tempfile.TemporaryDirectory() as home:
        cluster = Cluster(Path(home))
        try:
            cluster.coordinator()
            for name in HOSPITALS:
                shutil.copyfile(data / f"{name}.csv", Path(home, f"{name}.csv"))
                cluster.join(name)
            own_model_and_growth(cluster)
            comparison(cluster)
        finally:
            cluster.close()


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Coverage at twenty real sites of 40 rows under the default --min-rows, by themselves and beside a large site.

Usage: python benchmarks/small_sites.py DATA [REPEATS]
DATA holds stroke/ist.csv. Each site is a hospital of the trial, and its other rows are the test rows. The sites run the
code of `feduq deploy worker`, but a function call takes the place of the network.
"""

import sys
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pandas as pd

import feduq
from feduq.config.settings import Settings
from feduq.deploy.coordinator import superlink_run
from feduq.deploy.coordinator.superlink_control import Presence
from feduq.deploy.folders import FederationFolder, SiteFolder
from feduq.deploy.site.request_handler import Policy, Site

SITES, ROWS = 20, 40
SETTINGS = {"target": "dead_or_dependent", "rounds": 20, "local_steps": 4}


class DirectLink:
    def __init__(self, home, tables):
        FederationFolder.create(home / "fed", "localhost", 1, False)
        self.names, self.workers = list(tables), []
        for name, table in tables.items():
            table.to_csv(home / f"{name}.csv", index=False)
            folder = SiteFolder.create(home / name, home / "fed/invitation.toml", False)
            self.workers.append(Site(folder, Policy(str(home / f"{name}.csv"), None, (), Settings())))

    def sites(self):
        return {name: Presence(node, True, "") for node, name in enumerate(self.names)}

    def send(self, pieces, presence, most):
        return superlink_run.PendingRequest("", presence, most, self.workers[presence.node].respond(pieces))

    def collect(self, requests):
        return {name: sent.reply for name, sent in requests.items()}


def one_repeat(frame, seed, with_large):
    shuffled = frame.sample(frac=1, random_state=seed).drop(columns=["COUNTRY", "dead_14_days"])
    hospitals = {f"h{number}": own.drop(columns="HOSPNUM") for number, own in shuffled.groupby("HOSPNUM")}
    small = pd.Series([name for name, own in hospitals.items() if len(own) >= 2 * ROWS]).sample(
        SITES, random_state=seed
    )
    tables = {name: hospitals[name][:ROWS] for name in small}
    tests = [hospitals[name][ROWS : 2 * ROWS] for name in small]
    if with_large:  # as many rows again, for training and for the test
        others = pd.concat(own for name, own in hospitals.items() if name not in tables).sample(1600, random_state=seed)
        tables["large"], tests = others[:800], [*tests, others[800:]]
    with tempfile.TemporaryDirectory() as home:
        link = nullcontext(DirectLink(Path(home), tables))
        with patch.object(superlink_run, "linked", lambda path: link):
            predictor = feduq.fit("auto", federation=f"{home}/fed", seed=seed, **SETTINGS)
    run = feduq.evaluate(predictor, pd.concat(tests))
    withholding = sum(any("thresholds" in what for what in own) for own in run["withheld"].values())
    by_class = {label: own["coverage"] for label, own in run["classes"].items()}
    return {"coverage": run["coverage"], **by_class, "set size": run["set_size"], "sites that withheld": withholding}


if __name__ == "__main__":
    warnings.simplefilter("ignore", feduq.FeduqWarning)
    stroke, repeats = pd.read_csv(Path(sys.argv[1]) / "stroke/ist.csv"), int(sys.argv[2]) if sys.argv[2:] else 20
    for large in (False, True):
        runs = pd.DataFrame(one_repeat(stroke, seed, large) for seed in range(repeats))
        print(f"With a large site: {large}\n{runs.agg(['mean', 'sem']).round(4).to_string()}", flush=True)

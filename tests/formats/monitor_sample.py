"""Writes a sample of monitor.json beside the model that gave it, unless its format has one.

Run it from the folder `tests`, as `python -m formats.monitor_sample`.
"""

import json

from formats.make_samples import HERE, table

import feduq
from feduq.experiment import monitor


def monitored(folder):
    return feduq.monitor(feduq.load(folder / "model"), table(200).eval("size = size + 1"), by="label")


if __name__ == "__main__" and not (folder := HERE / f"monitor-{monitor.FORMAT}").exists():
    feduq.fit("linear", table(600), target="label", ignore="amount", workers=2, rounds=10).save(folder / "model")
    (folder / "monitor.json").write_text(json.dumps(monitored(folder)))

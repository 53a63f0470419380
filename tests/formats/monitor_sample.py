"""Writes a sample of monitor.json, unless its format has one.

Run it from the folder `tests`, as `python -m formats.monitor_sample`.
"""

import json

from formats.make_samples import HERE, table

import feduq
from feduq.inference.predictor import unwrap
from feduq.monitoring import monitor

RECORDED = {"predictions": {"rows": 75, "mean": 1.0, "std": 5.0}}  # in the form that fit stores


def monitored():
    predictor = feduq.load(HERE / "model-1/regression-dropout")
    unwrap(predictor).record.held_out.update(RECORDED)
    return feduq.monitor(predictor, table(200).eval("size = size + 1"), by="label")


if __name__ == "__main__" and not (sample := HERE / f"monitor-{monitor.FORMAT}.json").exists():
    sample.write_text(json.dumps(monitored()))

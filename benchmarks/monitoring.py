"""Whether `monitor` finds real drift, stays silent without it, and streams a long file, with default settings.

Usage: python benchmarks/monitoring.py DATA [PART ...] [--repeats 5]
DATA holds stroke/ist.csv (the International Stroke Trial). The parts are alarms and memory.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from run_parts import run_parts

import feduq

READING = {"target": "dead_or_dependent", "ignore": ["HOSPNUM", "COUNTRY", "dead_14_days"]}
KPA = 0.133322  # for one mmHg


def fit_on_uk(frame, seed):
    """Fit on a random half of the UK's rows, and return the predictor and the other half."""
    uk = frame[frame["COUNTRY"] == "UK"]
    fresh = uk.sample(frac=0.5, random_state=seed)
    return feduq.fit("auto", uk.drop(fresh.index), seed=seed, **READING), fresh


def moved(result):
    return [column["name"] for column in result["columns"] if column["drift"]]


def alarms(data, repeats):
    frame = pd.read_csv(data / "stroke/ist.csv")
    rows, italy = [], frame[frame["COUNTRY"] == "ITAL"]
    for seed in range(repeats):
        predictor, fresh = fit_on_uk(frame, seed)

        def count(source, predictor=predictor):
            return sum(feduq.monitor(predictor, source.sample(500, random_state=n))["drift"] for n in range(20))

        abroad, sample = feduq.monitor(predictor, italy), fresh.sample(500, random_state=seed)
        in_kpa = feduq.monitor(predictor, sample.assign(RSBP=KPA * sample["RSBP"]))
        rows.append(
            {
                "UK, of 20": count(fresh),
                "all fresh UK": feduq.monitor(predictor, fresh)["drift"],
                "Italy, of 20": count(italy),
                "all Italy": abroad["drift"],
                "flagged": abroad["flagged"]["share"],
                "columns": " ".join(moved(abroad)),
                "kPa": " ".join(moved(in_kpa)),
            }
        )
    return pd.DataFrame(rows)


def memory(data, repeats):
    """Run the command on files that repeat the fresh rows, each in a process of its own. It needs Linux."""
    (predictor, fresh), rows = fit_on_uk(pd.read_csv(data / "stroke/ist.csv"), 0), []
    with tempfile.TemporaryDirectory() as folder:
        predictor.save(Path(folder, "model"))
        for count in (100_000, 1_000_000):
            with Path(folder, "new.csv").open("w") as file:
                for start in range(0, count, 10_000):
                    fresh.sample(10_000, replace=True, random_state=start).to_csv(file, index=False, header=not start)
            command = [sys.executable, "-m", "feduq", "monitor", "model", "new.csv", "--out", str(count)]
            began, process = time.perf_counter(), subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            figures = {"seconds": time.perf_counter() - began, "CPU seconds": usage.ru_utime + usage.ru_stime}
            figures |= {"peak MiB": usage.ru_maxrss / 1024, "exit status": os.waitstatus_to_exitcode(status)}
            rows.append({"rows": count, **figures})
    return pd.DataFrame(rows)


if __name__ == "__main__":
    run_parts(__doc__, (alarms, memory), repeats=5)

"""Whole commands, start-up included: `predict` beside the imports that it needs, and beside an earlier version.

Usage: python benchmarks/start_up.py EARLIER [one_row] [many_rows] [demo]
EARLIER is a checkout of that version. It fits the models, so that both versions answer with the same ones.
The contenders take turns, and the median counts. Run it on an idle machine.
"""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from large_tables import made_up

TODAY = Path(__file__).absolute().parents[1]


def seconds(checkout, *arguments):
    environment, began = os.environ | {"PYTHONPATH": str(checkout / "src")}, time.perf_counter()
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - began


def feduq(checkout, line):
    return checkout, "-m", "feduq", *line.split()


def compare(title, turns, ours, theirs):
    times = [(seconds(*ours), seconds(*theirs)) for _ in range(turns)]
    own, other = map(statistics.median, zip(*times, strict=True))
    print(f"{title}: {own:.2f} s against {other:.2f} s; ratio {own / other:.2f}", flush=True)


def fit(earlier, rows, columns, new_rows):
    """Save a default model of the first columns of a made-up table, and new rows for it."""
    frame = made_up("smooth", rows + new_rows, "classification")[0].round(4).iloc[:, [*range(columns), -1]]
    frame[:rows].to_csv("train.csv", index=False)
    frame[rows:].to_csv("new.csv", index=False)
    seconds(*feduq(earlier, "fit --train train.csv --target y --out model --overwrite"))


def one_row(earlier):
    fit(earlier, 1000, 13, 1)
    ours = feduq(TODAY, "predict model new.csv")
    compare("One row, against importing torch and pandas", 9, ours, (TODAY, "-c", "import torch, pandas"))


def many_rows(earlier):
    for rows, columns in ((1000, 13), (20_000, 50)):
        fit(earlier, rows, columns, 600_000)
        lines = (feduq(own, "predict model new.csv --out answers.csv --overwrite") for own in (TODAY, earlier))
        compare(f"600,000 rows of {columns} columns, against the earlier version", 5, *lines)


def demo(earlier):
    lines = (feduq(own, "demo --out demo --overwrite") for own in (TODAY, earlier))
    compare("The demo, against the earlier version", 3, *lines)


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).absolute()
    for own in (TODAY, checkout):
        compileall.compile_dir(own / "src", quiet=1)  # as installing does
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for part in (one_row, many_rows, demo):
            if part.__name__ in sys.argv[2:] or len(sys.argv) == 2:
                part(checkout)

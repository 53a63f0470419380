"""How time and memory grow with workers and rows. Each measurement runs in a process of its own.

Usage: python benchmarks/scaling.py [workers] [memory] [prediction] [tables]
   or: python benchmarks/scaling.py --predict MODEL TABLE, to set `predict` beside pandas on files that exist
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

import feduq
from feduq.cli.main import run

RAW = {"local_epochs": 1, "calibration_share": 0}


def rows(count, features):
    x = np.random.default_rng(0).standard_normal((count, features), np.float32)
    return x, x[:, :10].argmax(1)


def peak():
    """Megabytes, on Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def workers(count):
    data = feduq.partition(rows(count * 320, 32), count)
    feduq.fit("mlp", data[:2], hidden="64,64", rounds=1, **RAW)
    began = time.perf_counter()
    feduq.fit("mlp", data, hidden="64,64", rounds=20, **RAW)
    return f"{count:,} workers × 320 rows, 20 rounds: {time.perf_counter() - began:.2f} s"


def memory(count):
    predictor = feduq.fit("mlp", rows(count * 20, 100), workers=count, hidden="1000,900", rounds=2, **RAW)
    weights = sum(tensor.numel() for tensor in predictor.state_dicts()[0].values())
    return f"{count:,} workers, {weights:,} weights: peak {peak():,.0f} MB"


def prediction(count):
    predictor = feduq.fit("mlp", rows(2000, 32), method="swag", rounds=1)
    x = np.ones((count, 32), np.float32)
    predictor.predict(x[:20_000])
    before, answer = peak(), predictor.predict(x)
    arrays = [*answer.scores.values(), *(value for value in vars(answer).values() if isinstance(value, np.ndarray))]
    output = sum(array.nbytes for array in arrays) / 1e6
    return f"predicting {count:,} rows: the peak rises by {peak() - before:,.0f} MB, with an output of {output:,.0f} MB"


def write_table(path, count):
    x, y = rows(count, 45)
    frame = pd.DataFrame(x.astype(float).round(4)).add_prefix("x")
    words = {f"c{n}": np.array(list("abcdef"))[(y + n) % 6] for n in range(4)}
    frame.assign(**words, y=y).to_csv(path, index=False)


def command(*words):
    """The seconds and the peak megabytes of one of feduq's commands."""
    began = time.perf_counter()
    if run(list(map(str, words))):
        raise RuntimeError(words)
    return time.perf_counter() - began, peak()


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def with_pandas(table, answers):
    """Seconds to read the table, and to write the same answers. Loading those, and importing pandas, do not count."""
    frame = pd.read_csv(answers, dtype={"set": str})
    began = time.perf_counter()
    pd.read_csv(table)
    read = time.perf_counter()
    frame.to_csv(answers.with_name("pandas.csv"), index=False)
    return read - began, time.perf_counter() - read


def against_pandas(model, table):
    """feduq's seconds include importing torch and opening the model."""
    with tempfile.TemporaryDirectory() as folder:
        answers = Path(folder, "answers.csv")
        seconds, most = apart(command, "predict", model, table, "--out", answers)
        read, write = apart(with_pandas, table, answers)
        parquet = apart(command, "predict", model, table, "--out", answers.with_suffix(".parquet"))
    return (
        f"predict {seconds:.1f} s and {most:,.0f} MB; pandas reads in {read:.1f} s and writes in {write:.1f} s; "
        f"ratio {seconds / (read + write):.2f}; predict into Parquet {parquet[0]:.1f} s and {parquet[1]:,.0f} MB"
    )


def tables(count):
    with tempfile.TemporaryDirectory() as folder:
        table, model = Path(folder, "table.csv"), Path(folder, "model")
        apart(write_table, table, count)
        seconds, most = apart(command, "fit", "--train", table, "--target", "y", "--out", model)
        return f"{count:,} rows × 50 columns: fit {seconds:.1f} s and {most:,.0f} MB; {against_pandas(model, table)}"


PARTS = {workers: (100, 1000), memory: (1000,), prediction: (200_000, 2_000_000), tables: (100_000, 1_000_000)}

if __name__ == "__main__" and sys.argv[1:2] == ["--predict"]:
    print(against_pandas(*sys.argv[2:]))
elif __name__ == "__main__":
    for part, counts in PARTS.items():
        if part.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            for count in counts:
                print(tables(count) if part is tables else apart(part, count), flush=True)

"""Seconds a round for feduq, a plain PyTorch loop, pfl, Flower's simulation and the limit, in one run.

Usage: python benchmarks/speed/run.py [CASE ...] [--passes 3] [--no-peers] [--device cpu]
`benchmarks/speed/peers.sh` makes the peers' environments. Run it on an idle machine.
"""

import argparse
import json
import statistics
import subprocess
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from cases import CASES
from contenders import limit, plain, with_feduq

HERE = Path(__file__).absolute().parent
CONTENDERS = {"plain": plain, "limit": limit, "feduq": with_feduq, "loop": partial(with_feduq, engine="loop")}


def timed(contender, case, data, rounds):
    """Whole rounds count. feduq reports the time of its own, since a fit also sets up and measures the distance."""
    began = time.perf_counter()
    own = contender(case, data, rounds)
    torch.zeros(1, device=case.device).item()  # waits for a GPU to finish
    return (own or time.perf_counter() - began) / rounds


def peer(name, key):
    python = HERE.parents[1] / ".peers" / name / "bin" / "python"
    done = subprocess.run([python, HERE / f"peer_{name}.py", key], capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])["seconds"]


def measure(key, passes, peers, device):
    case = replace(CASES[key], device=device)
    data = case.data()
    few = [(torch.randn(2 * case.batch, *case.shape), torch.arange(2 * case.batch) % 10)] * 2
    for contender in CONTENDERS.values():
        contender(replace(case, workers=2, present=None), few, 1)
    # Those that are quick get more rounds, so that each is timed for some seconds.
    more = 1 if case.rounds == 1 else 2 if len(case.shape) == 3 else 10
    rounds = {name: case.rounds * (more if name in ("limit", "feduq") else 1) for name in CONTENDERS}
    times = [{n: timed(f, case, data, rounds[n]) for n, f in CONTENDERS.items()} for _ in range(passes)]
    seconds = {name: statistics.median(each[name] for each in times) for name in CONTENDERS}
    return seconds | {name: peer(name, key) for name in ("pfl", "flower") if peers}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--passes", type=int, default=3)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--device", default="cpu", help="of all contenders but the peers")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # these runs are too short to learn
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}")
    print("| Workload | Plain loop | pfl | Flower | feduq, `loop` | feduq | Limit | Against plain | Against limit |")
    for key in options.cases:
        s = measure(key, options.passes, not options.no_peers, options.device)
        cells = [f"{1000 * s[n]:,.0f}" if n in s else "" for n in ("plain", "pfl", "flower", "loop", "feduq")]
        ratios = f"{1000 * s['limit']:,.1f} | {s['plain'] / s['feduq']:.2f}× | {s['feduq'] / s['limit']:.2f}"
        print(f"| {CASES[key].title} | {' | '.join(cells)} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()

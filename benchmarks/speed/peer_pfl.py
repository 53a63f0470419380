"""Times federated averaging in pfl, by default as a distributed simulation with one process for each core.

    .peers/pfl/bin/python benchmarks/speed/peer_pfl.py CASE [--rounds N] [--processes N]

The work is that of `contenders.plain`, with two differences. pfl averages parameters only, so BatchNorm's running
statistics are neither reset nor averaged. A round that takes some of the workers takes them in turn, because pfl's
random sampler draws with replacement.
"""

import argparse
import json
import os
import sys
import time
from functools import partial

import torch
import torch.nn.functional as F
from cases import CASES, LR, MOMENTUM
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel

CORES = len(os.sched_getaffinity(0))


def simulate(case, rounds, processes):
    """Returns the mean seconds of a round and the final weights."""
    torch.set_num_threads(max(1, CORES // processes))
    torch.manual_seed(0)  # every process must start from the same weights
    data, network = case.data(), case.model()
    network.loss = lambda x, y: F.cross_entropy(network(x), y)
    network.metrics = lambda x, y: {}
    model = PyTorchModel(network, partial(torch.optim.SGD, momentum=MOMENTUM), torch.optim.SGD(network.parameters(), 1))

    def shuffled(worker):
        x, y = data[worker]
        rows = torch.randperm(len(x))
        return Dataset((x[rows], y[rows]))

    # Dealt out in order of size, the workers load the processes evenly. pfl's own balancing starts helper processes
    # that sample ahead for over a second, which would fall into the few rounds that are timed.
    order = sorted(range(case.workers), key=lambda worker: len(data[worker][0]))
    workers = FederatedDataset(shuffled, get_user_sampler("minimize_reuse", order))
    backend = SimulatedBackend(workers, None, [WeightByDatapoints()])
    local = NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LR, local_batch_size=case.batch)
    algorithm = FederatedAveraging()

    def run_until(round_, present):
        settings = NNAlgorithmParams(round_, sys.maxsize, present, val_cohort_size=None)
        algorithm.run(settings, backend, model, local, send_metrics_to_platform=False)

    run_until(1, 2 * processes)  # the warm-up, which also takes the one round that pfl always evaluates
    start = time.perf_counter()
    run_until(1 + rounds, case.present or case.workers)
    return (time.perf_counter() - start) / rounds, network.state_dict()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--processes", type=int, default=CORES)
    arguments = parser.parse_args()
    os.environ |= {"PFL_PYTORCH_DEVICE": "cpu", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    if arguments.processes > 1 and "RANK" not in os.environ:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        os.execv(sys.executable, [sys.executable, *torchrun, f"--nproc-per-node={arguments.processes}", *sys.argv])
    case = CASES[arguments.case]
    seconds, _ = simulate(case, arguments.rounds or case.rounds, arguments.processes)
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main()

"""Times federated averaging in Flower's simulation, by default with one Ray actor for each core.

    .peers/flower/bin/python benchmarks/speed/peer_flower.py CASE [--rounds N] [--processes N]

The work is that of `contenders.plain`, momentum and BatchNorm's running statistics included.

Ray probes cloud metadata addresses even with usage statistics off. So this script runs itself again in Linux
namespaces that have no network but loopback, and imports Flower only there.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import cache

import torch
from cases import CASES
from contenders import train_locally

CORES = len(os.sched_getaffinity(0))
HOME = "/dev/shm/home"  # on a mount that only the namespace sees, and that ends with it
ENVIRONMENT = {
    "HOME": HOME,
    "RAY_TMPDIR": HOME,
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
}
# Ray skips its probe when it finds a cluster configuration in HOME.
SET_UP = (
    "ip link set lo up && mount -t tmpfs tmpfs /dev/shm && mkdir ~ "
    '&& echo {} > ~/ray_bootstrap_config.yaml && exec "$@"'
)
# Every process of the PID namespace dies with this script, however it ends.
UNSHARE = [
    *("setpriv", "--pdeathsig=KILL", "unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", SET_UP, "sh"),
]


def isolate():
    """Returns only inside the namespaces. Outside, it runs the script again in them and exits with its status."""
    if os.getpid() == 1 and ENVIRONMENT.items() <= os.environ.items():
        return
    environment = os.environ | ENVIRONMENT
    try:
        subprocess.run([*UNSHARE, "true"], env=environment, check=True)
    except (OSError, subprocess.CalledProcessError):
        sys.exit(
            "Flower was not run: Ray probes cloud metadata addresses, and could not be cut off from the network. "
            "That needs Linux with user namespaces allowed, util-linux (unshare, setpriv) and iproute2 (ip)."
        )
    sys.exit(subprocess.run([*UNSHARE, sys.executable, *sys.argv], env=environment).returncode)


@cache
def load(name, threads):
    """Runs once in each actor."""
    torch.set_num_threads(threads)
    case = CASES[name]
    return case.model(), case.data(), case.batch


def train(message, context):
    from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict

    config = message.content["config"]
    model, data, batch = load(config["case"], config["threads"])
    x, y = data[context.node_config["partition-id"]]
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    train_locally(model, x, y, batch)
    reply = {"arrays": ArrayRecord(model.state_dict()), "metrics": MetricRecord({"num-examples": len(x)})}
    return Message(RecordDict(reply), reply_to=message)


def simulate(name, rounds, processes):
    """Returns the mean seconds of a round and the final weights."""
    isolate()
    from flwr.app import ArrayRecord, ConfigRecord
    from flwr.clientapp import ClientApp
    from flwr.serverapp import ServerApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.simulation import run_simulation

    case, threads, outcome = CASES[name], max(1, CORES // processes), []
    client, server = ClientApp(), ServerApp()
    client.train()(train)

    def run(grid, arrays, rounds, present):
        def check(replies, _):
            if len(replies) != present:  # FedAvg would go on without the workers that failed
                raise RuntimeError(f"Only {len(replies)} of {present} workers trained.")

        strategy = FedAvg(
            fraction_train=present / case.workers,
            fraction_evaluate=0,
            min_train_nodes=present,
            min_available_nodes=case.workers,
            train_metrics_aggr_fn=check,
        )
        config = ConfigRecord({"case": name, "threads": threads})
        return strategy.start(grid, arrays, rounds, train_config=config).arrays

    @server.main()
    def _(grid, context):
        arrays = run(grid, ArrayRecord(case.model().state_dict()), 1, 2 * processes)  # warms up every actor
        start = time.perf_counter()
        arrays = run(grid, arrays, rounds, case.present or case.workers)
        outcome.extend([(time.perf_counter() - start) / rounds, arrays.to_torch_state_dict()])

    backend = {
        "init_args": {"num_cpus": processes * threads, "num_gpus": 0, "log_to_driver": False},
        "client_resources": {"num_cpus": threads, "num_gpus": 0},
    }
    run_simulation(server, client, case.workers, backend_config=backend)
    if not outcome[1]:
        raise RuntimeError("No worker trained.")
    return outcome


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--processes", type=int, default=CORES)
    arguments = parser.parse_args()
    seconds, _ = simulate(arguments.case, arguments.rounds or CASES[arguments.case].rounds, arguments.processes)
    print(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    # Ray would pickle the functions of __main__ anew for every message, and the actors would lose their cache.
    import peer_flower

    peer_flower.main()

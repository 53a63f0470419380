"""A federation of real processes on loopback.

Importing torch takes seconds, so the processes are forked from one that has done it, and then run the command line.
"""

import gc
import io
import multiprocessing
import os
import signal
import socket
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

from feduq.cli.main import main, run
from feduq.deploy import versions, wire

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["feduq.api", "feduq.cli.main", "feduq.deploy.site.request_handler", "torch._dynamo"]
PRELOADED += [f"feduq.deploy.coordinator.{name}" for name in ("masked_workers", "service", "superlink_run")]
FORKS.set_forkserver_preload(PRELOADED)


def until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return result


def next_protocol():
    """Have this process act as a release of the next protocol."""
    versions.PROTOCOL += 1
    wire.VERSION = f"protocol {versions.PROTOCOL}"


def command(arguments, home, log, prepare):
    gc.freeze()  # or a collection would go through all that was preloaded, and copy its pages
    os.chdir(home)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    os.environ["OMP_NUM_THREADS"] = "1"
    sys.modules["torch"].set_num_threads(1)
    if prepare:
        prepare()
    sys.argv = ["feduq", *arguments]
    main()


class Cluster:
    def __init__(self, home, prepare=None):
        """Each process calls `prepare` before its command."""
        self.prepare = prepare
        self.home, self.fed, self.processes = home, home / "fed", {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.deploy("init", self.fed, "--host", "127.0.0.1", "--port", self.port)

    def deploy(self, *arguments):
        with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
            assert run(["deploy", *map(str, arguments)]) == 0, said.getvalue()

    def join(self, name, enroll=True):
        self.deploy("key", self.home / name, "--invitation", self.fed / "invitation.toml")
        if enroll:
            self.deploy("enroll", self.fed, self.home / name / "key.pub", "--name", name)

    def start(self, name, *arguments, prepare=None):
        (log := self.home / f"{name}.log").write_text("")
        given = list(map(str, arguments)), self.home, log, prepare or self.prepare
        self.processes[name] = process = FORKS.Process(target=command, args=given, daemon=True)
        process.start()
        return process

    def coordinator(self):
        self.start("coordinator", "deploy", "coordinator", self.fed)
        self.hear("coordinator", "ready")

    def worker(self, name, train, *more):
        self.start(name, "deploy", "worker", self.home / name, "--train", train, *more)

    def log(self, name):
        return (self.home / f"{name}.log").read_text()

    def hear(self, name, words):
        until(lambda: words in self.log(name) or self.processes[name].exitcode is not None)
        assert words in self.log(name)

    def send(self, name, how):
        if self.processes[name].exitcode is None:
            os.kill(self.processes[name].pid, how)

    def wait(self, name):
        self.processes[name].join(180)
        return self.processes[name].exitcode

    def stop(self, name, how=signal.SIGTERM):
        self.send(name, how)
        status = self.wait(name)
        del self.processes[name]
        return status

    def close(self):
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)

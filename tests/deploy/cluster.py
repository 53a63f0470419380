"""A federation of real processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time

from feduq.cli.main import run


def until(condition, seconds=180):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "it never happened"
        time.sleep(0.05)
    return result


class Cluster:
    def __init__(self, home):
        self.home, self.fed, self.processes = home, home / "fed", {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.deploy("init", self.fed, "--host", "127.0.0.1", "--port", self.port)

    def deploy(self, *arguments):
        assert run(["deploy", *map(str, arguments)]) == 0

    def join(self, name, enroll=True):
        self.deploy("key", self.home / name, "--invitation", self.fed / "invitation.toml")
        if enroll:
            self.deploy("enroll", self.fed, self.home / name / "key.pub", "--name", name)

    def start(self, name, *arguments):
        with (self.home / f"{name}.log").open("w") as log:
            command = [sys.executable, "-m", "feduq", *map(str, arguments)]
            environment = os.environ | {"OMP_NUM_THREADS": "1"}
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.home, env=environment)
        return self.processes[name]

    def coordinator(self):
        self.start("coordinator", "deploy", "coordinator", self.fed)
        self.hear("coordinator", "ready")

    def worker(self, name, train, *more):
        self.start(name, "deploy", "worker", self.home / name, "--train", train, *more)

    def log(self, name):
        return (self.home / f"{name}.log").read_text()

    def hear(self, name, words):
        until(lambda: words in self.log(name) or self.processes[name].poll() is not None)
        assert words in self.log(name)

    def stop(self, name, how=signal.SIGTERM):
        process = self.processes.pop(name)
        process.send_signal(how)
        return process.wait(60)

    def close(self):
        for name in list(self.processes):
            self.stop(name, signal.SIGKILL)

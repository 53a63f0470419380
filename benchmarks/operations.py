"""Services and upgrades with real processes on loopback, each started by the command in its systemd unit.

Usage: python benchmarks/operations.py DATA_FOLDER [OLD_CHECKOUT]
The folder holds cleveland.csv, hungarian.csv and va.csv of the UCI heart data, with the target `disease`.
OLD_CHECKOUT is a checkout of feduq with another protocol. It needs nginx and systemd-analyze.
"""

import json
import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

from safetensors.numpy import load_file

HOSPITALS = ("cleveland", "hungarian", "va")
FEDUQ = sys.executable, "-m", "feduq"
FIT = "fit", "--federation", "fed", "--target", "disease", "--rounds", "20", "--method", "global"
running = {}


def feduq(*arguments):
    return subprocess.run([*FEDUQ, *map(str, arguments)], capture_output=True, text=True)


def start(name, command, first=None):
    """Start a process in place of the one of that name. Python finds the packages in `first` before all others."""
    stop(name)
    path = os.pathsep.join(filter(None, [first and str(first), os.environ.get("PYTHONPATH")]))
    with open(f"{name}.log", "w") as log:
        running[name] = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"PYTHONPATH": path})


def stop(name):
    if process := running.pop(name, None):
        process.terminate()
        process.wait()


def hear(name, words, file=None):
    while words not in Path(file or f"{name}.log").read_text():
        assert running[name].poll() is None, Path(f"{name}.log").read_text()
        time.sleep(0.05)


def unit_command(folder, *options):
    """Write the folder's unit, have systemd check it, and return its command."""
    (file := Path(f"{folder}.service").absolute()).write_text(feduq("deploy", "service", folder, *options).stdout)
    checked = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    rated = subprocess.run(["systemd-analyze", "security", "--offline=true", file], capture_output=True, text=True)
    print(f"{file.name}: verify exits with {checked.returncode}. {checked.stderr}{rated.stdout.splitlines()[-1]}")
    (line,) = (line for line in file.read_text().splitlines() if line.startswith("ExecStart="))
    return shlex.split(line.removeprefix("ExecStart=").replace("%%", "%").replace("$$", "$"))


def status(title):
    shown = feduq("deploy", "status", "fed")
    print(f"\n{title}: status exits with {shown.returncode}\n{shown.stdout}", flush=True)


def same_weights(*models):
    first, second = (load_file(f"{model}/weights.safetensors") for model in models)
    return all((first[name] == second[name]).all() for name in first)


def main(data, old):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    feduq("deploy", "init", "fed", "--host", "127.0.0.1", "--port", port)
    commands = {"fed": unit_command("fed")}
    for name in HOSPITALS:
        feduq("deploy", "key", name, "--invitation", "fed/invitation.toml")
        feduq("deploy", "enroll", "fed", f"{name}/key.pub", "--name", name)
        commands[name] = unit_command(name, "--", "--train", data / f"{name}.csv", "--target", "disease")
    for name, command in commands.items():
        start(name, command)
        hear(name, "ready" if name == "fed" else "Connected")
    status("All of one version")
    assert feduq(*FIT, "--out", "unbroken").returncode == 0

    start("va", [*commands["va"], "--approve"])
    hear("va", "Connected")
    start("job", [*FEDUQ, *FIT, "--out", "upgraded"])
    hear("job", "to approve")
    status("va has yet to approve")
    job = json.loads(feduq("deploy", "status", "fed", "--json").stdout)["sites"][-1]["waits_to_approve"]
    Path("va/audit.jsonl").write_text("")
    feduq("deploy", "approve", "va", job)
    hear("job", '"round": 5', "va/audit.jsonl")
    running["job"].kill()
    (patch := Path("patch/feduq-9.9.9.dist-info").absolute()).mkdir(parents=True)
    (patch / "METADATA").write_text("Metadata-Version: 2.1\nName: feduq\nVersion: 9.9.9\n")
    start("va", [*commands["va"], "--approve"], patch.parent)
    hear("va", "Connected")
    status("The job is killed, and va has another version")
    assert feduq(*FIT, "--out", "upgraded", "--resume").returncode == 0
    print(f"Resumed with no new approval. The weights of the unbroken run: {same_weights('unbroken', 'upgraded')}")

    if old:
        start("va", commands["va"], old / "src")
        hear("va", "Connected")
        status("va has the old checkout")
        before = [Path(name, "audit.jsonl").read_text() for name in HOSPITALS]
        refused = feduq(*FIT, "--out", "refused")
        untouched = before == [Path(name, "audit.jsonl").read_text() for name in HOSPITALS]
        print(f"fit exits with {refused.returncode}, and no site got a request: {untouched}\n{refused.stderr}")
    stop("va")
    status("va is stopped")
    stop("fed")
    status("The coordinator is stopped")
    print(Path("fed.log").read_text())


if __name__ == "__main__":
    given = [Path(argument).absolute() for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as home, chdir(home):
        try:
            main(given[0], given[1] if given[1:] else None)
        finally:
            for name in list(running):
                stop(name)

"""`deploy service`, and what the commands of real sites say on Windows."""

import os
import shutil
import subprocess
import sys

import pytest

ODD = "a b %h $HOME ${x} 'c' \"d\" \\n ; é"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")


@pytest.fixture
def made(cli, tmp_path):
    assert cli("deploy init --host 127.0.0.1 --port 443 fed")[0] == 0
    assert cli("deploy key --invitation fed/invitation.toml site")[0] == 0
    (tmp_path / "rows.csv").touch()
    return cli


def as_systemd_reads(unit, folder):
    """Return the lines of systemd's own dump of the unit, which it must have accepted without a remark."""
    (file := folder / "feduq.service").write_text(unit, encoding="utf-8")
    check = ["systemd-analyze", "verify", str(file)]
    quiet = subprocess.run(check, capture_output=True, text=True)
    assert (quiet.returncode, "feduq" in quiet.stderr) == (0, False), quiet.stderr
    dump = subprocess.run(check, capture_output=True, text=True, env=os.environ | {"SYSTEMD_LOG_LEVEL": "debug"})
    return [line.strip() for line in dump.stdout.splitlines()]


def command_in(dump):
    """The dump quotes the words for a shell. Only when it starts them does systemd turn $$ into $."""
    (line,) = (line.removeprefix("Command Line: ") for line in dump if line.startswith("Command Line: "))
    words = subprocess.run(["sh", "-c", f"printf '%s\\n' {line}"], capture_output=True, text=True).stdout.splitlines()
    assert not any("$" in word.replace("$$", "") for word in words)
    return [word.replace("$$", "$") for word in words]


@needs_systemd
def test_systemd_reads_a_workers_odd_paths_and_options_as_text(made, tmp_path):
    (home := tmp_path / ODD).mkdir()
    for name in ("site", "rows.csv"):
        (tmp_path / name).rename(home / name)
    options = "--train", f"{ODD}/rows.csv", "--target", ODD, "--missing=-9", "--ignore", ";", "--approve"
    code, unit, _ = made("deploy service", f"{ODD}/site", "--", *options)
    assert code == 0
    dump = as_systemd_reads(unit, tmp_path)
    start = [sys.executable, "-m", "feduq", "deploy", "worker", str(home / "site"), "--train", str(home / "rows.csv")]
    words = command_in(dump)
    assert (words[:8], sorted(words[8:])) == (start, sorted(options[2:]))
    assert any(line.startswith("ReadWritePaths: ") and str(home / "site") in line for line in dump)
    assert "ProtectSystem: strict" in dump


@needs_systemd
def test_systemd_accepts_a_coordinator_whose_python_has_an_odd_path(made, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", python := f"/opt/{ODD}/python")
    dump = as_systemd_reads(made("deploy service fed")[1], tmp_path)
    assert command_in(dump) == ["/usr/bin/env", python, "-m", "feduq", "deploy", "coordinator", str(tmp_path / "fed")]
    assert "AmbientCapabilities: cap_net_bind_service" in dump


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["site"], "Give the worker's options"),
        (["nowhere"], "is no folder of"),
        (["fed", "--", "--train", "rows.csv"], "takes no options"),
        (["site", "--", "--target", "y"], "--train"),
        (["site", "--", "--train", "gone.csv"], "gone.csv does not exist"),
        (["site", "--", "--train", "rows.csv", "--tagret", "y"], "--tagret"),
        (["site", "--", "--train", "rows.csv", "--epsilon", "0"], "epsilon cannot be 0"),
        (["site", "--", "--train", "rows.csv", "--target", "y\nUser=x"], "cannot be printed"),
    ],
)
def test_a_unit_that_could_not_start_is_not_printed(made, arguments, message):
    code, unit, said = made("deploy service", *arguments)
    assert (code, unit, message in said) == (2, "", True), said


@pytest.mark.parametrize(
    "line",
    [
        *("deploy coordinator fed", "deploy worker site --train rows.csv", "deploy service fed"),
        "describe --federation fed --out no",
    ],
)
def test_on_windows_a_command_that_cannot_work_says_so(made, monkeypatch, line):
    made("describe --federation fed --out no")  # its libraries look at the platform when they are imported
    monkeypatch.setattr(sys, "platform", "win32")
    code, _, said = made(line)
    assert (code, "On Windows" in said) == (2, True)

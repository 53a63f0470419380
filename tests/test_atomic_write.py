import errno
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from feduq import FeduqError, FeduqWarning
from feduq.atomic_write import CARD_MARK, check_folder, staged, write_whole

needs_pipes = pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")


def write(folder, **files):
    with staged(folder, True) as stage:
        for name, text in files.items():
            (stage / name).write_text(text)


def content(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


@needs_pipes
@pytest.mark.parametrize("name", ["pipe", "link"])
@pytest.mark.parametrize("folder", [True, False])
def test_a_pipe_is_never_replaced(tmp_path, name, folder):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("pipe")
    with pytest.raises(FeduqError, match="is a pipe"), staged(tmp_path / name, True, folder) as stage:
        stage.touch()
    assert (tmp_path / name).is_fifo()


@needs_pipes
def test_a_pipe_within_the_folder_stops_all_files(tmp_path):
    write(tmp_path, a="old")
    os.mkfifo(tmp_path / "b")
    with pytest.raises(FeduqError, match="is a pipe"):
        write(tmp_path, a="new", b="new")
    assert ((tmp_path / "a").read_text(), (tmp_path / "b").is_fifo()) == ("old", True)


def test_a_link_to_a_file_stays_and_its_file_is_written(tmp_path):
    (tmp_path / "file").write_text("old")
    (tmp_path / "link").symlink_to("file")
    with staged(tmp_path / "link", True, folder=False) as stage:
        stage.write_text("new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "file").read_text()) == (True, "new")


@pytest.mark.parametrize("failing", range(5))
def test_a_rename_that_fails_leaves_all_earlier_files(tmp_path, monkeypatch, failing):
    write(tmp_path, a="old", c="old")
    replace, calls = Path.replace, iter(range(100))

    def unreliable(source, target):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", unreliable)
    with pytest.raises(FeduqError, match="No space"):
        write(tmp_path, a="new", b="new", c="new")
    assert content(tmp_path) == {"a": "old", "c": "old"}


def test_a_place_that_cannot_even_be_looked_at_is_refused_with_the_cause(tmp_path):
    with pytest.raises(FeduqError, match=r"Cannot write .*too long"):
        check_folder(tmp_path / ("x" * 300), False, "results.json")


def test_a_card_replaces_a_card_but_not_the_users_own_readme(tmp_path):
    for text in ("first", "second"):
        write(tmp_path, **{"README.md": text + CARD_MARK})
    assert content(tmp_path) == {"README.md": "second" + CARD_MARK}
    (tmp_path / "README.md").write_text("my notes")
    with pytest.warns(FeduqWarning, match="has no card"):
        write(tmp_path, **{"README.md": CARD_MARK, "weights": "new"})
    assert content(tmp_path) == {"README.md": "my notes", "weights": "new"}


WRITER = """
import sys
from pathlib import Path
from feduq.atomic_write import staged
from feduq.cli import main

def run(arguments):
    with staged(Path(arguments[0]), False, arguments[1] == "True") as stage:
        (stage / "a" if stage.is_dir() else stage).write_text("patient 17")
        print(flush=True)
        sys.stdin.read()

main.run = run
main.main()
"""


@pytest.fixture
def under_way():
    """Starts a command that stays in the midst of writing."""
    started = []

    def start(path, folder):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([sys.executable, "-c", WRITER, path, str(folder)], **pipes))
        assert started[-1].stdout.readline()
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("kind", ["file", "new folder", "empty folder", "folder made since"])
def test_a_rerun_removes_what_a_killed_command_staged(tmp_path, under_way, kind):
    out, folder = tmp_path / "out", kind != "file"
    if kind == "empty folder":
        out.mkdir()
    (process := under_way(out, folder)).kill()
    process.wait()
    assert list(tmp_path.rglob(".feduq-*"))
    if kind == "folder made since":
        out.mkdir()
    with staged(out, False, folder) as stage:
        (stage / "a" if folder else stage).write_text("new")
    assert sorted(tmp_path.rglob("*")) == [out, *[out / "a"] * folder]


def test_what_a_running_command_has_staged_stays(tmp_path, under_way):
    process = under_way(tmp_path / "slow", True)
    write(tmp_path / "quick", a="new")
    process.communicate()
    assert content(tmp_path / "slow") == {"a": "patient 17"}


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_stopped_command_leaves_nothing(tmp_path, under_way, name):
    if signal.getsignal(number := getattr(signal, name)) == signal.SIG_IGN:
        pytest.skip("it is ignored, as under nohup")
    (process := under_way(tmp_path / "out", False)).send_signal(number)
    assert (process.wait(), list(tmp_path.iterdir())) == (128 + number, [])


def test_files_that_a_killed_command_was_replacing_stay_until_new_ones_are_whole(tmp_path):
    for part in ("output", "earlier"):
        (tmp_path / ".feduq-killed" / part).mkdir(parents=True)
    (old := tmp_path / ".feduq-killed/earlier/a").write_text("old")
    with staged(tmp_path, True) as stage:
        (stage / "a").write_text("new")
        assert old.exists()
    assert content(tmp_path) == {"a": "new"}


def test_output_that_appears_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(FeduqError, match="exists already"), staged(tmp_path / "out", False, False):
        (tmp_path / "out").write_text("another's")
    assert content(tmp_path) == {"out": "another's"}


def test_a_file_that_appears_after_the_last_check_is_not_replaced(tmp_path, monkeypatch):
    link = os.link
    monkeypatch.setattr(os, "link", lambda stage, target: (target.write_text("another's"), link(stage, target)))
    with pytest.raises(FeduqError, match="exists already"), staged(tmp_path / "out", False, False):
        pass
    assert content(tmp_path) == {"out": "another's"}


@pytest.mark.parametrize(("failure", "plain"), [(None, 0), (errno.ENOTSUP, 2), (errno.EIO, None)])
def test_macos_flushes_the_drives_own_cache_where_it_can(tmp_path, monkeypatch, failure, plain):
    fcntl, full, synced = pytest.importorskip("fcntl"), [], []

    def control(descriptor, command):
        full.append(command)
        if failure:
            raise OSError(failure, "failed")

    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", synced.append)
    if plain is None:
        with pytest.raises(OSError, match="failed"):
            write_whole(tmp_path / "spent.json", b"{}")
    else:
        write_whole(tmp_path / "spent.json", b"{}")
        assert (full, len(synced)) == ([51, 51], plain)  # the file and its folder


def test_no_other_module_syncs_by_itself():
    source = Path(sys.modules["feduq"].__file__).parent
    assert [own.name for own in source.rglob("*.py") if b"fsync" in own.read_bytes()] == ["atomic_write.py"]

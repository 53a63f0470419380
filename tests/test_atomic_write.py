import os
from pathlib import Path

import pytest

from feduq import FeduqError, FeduqWarning
from feduq.atomic_write import CARD_MARK, check_folder, staged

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

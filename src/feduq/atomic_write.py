"""Writing files and folders whole or not at all, and checking beforehand that they can be written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feduq.errors import FeduqError


def check_free(path: Path, overwrite: bool, folder: bool = True) -> None:
    """Refuse a place that cannot be written, so that the user hears of it before the work."""
    if path.exists():
        if path.is_dir() != folder:
            raise FeduqError(f"{path} exists and is not a {'folder' if folder else 'file'}. Choose another.")
        if not overwrite and (not folder or any(path.iterdir())):
            raise FeduqError(f"{path} exists already. Choose another place, or pass --overwrite.")
    home = _home(path)
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise FeduqError(f"Cannot write {path}: {home} is not a folder that you may write to.")


def check_folder(path: Path, overwrite: bool, foreign: str) -> None:
    """Check an output folder as `check_free` does, and refuse it if it holds the file `foreign`.

    That file marks another kind of output. A model and results cannot share a folder, since each has its own
    config.toml.
    """
    if (path / foreign).exists():
        raise FeduqError(f"{path} holds another kind of output ({foreign}). Choose another folder.")
    check_free(path, overwrite)


@contextmanager
def staged(path: Path, overwrite: bool, folder: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    In a folder that exists, only the files written here are replaced: the user's own stay.
    """
    check_free(path, overwrite, folder)
    try:
        with tempfile.TemporaryDirectory(dir=_home(path), prefix=".feduq-") as scratch:
            stage = Path(scratch, "output")
            if folder:
                stage.mkdir()
            yield stage
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_dir():
                for file in stage.iterdir():
                    file.replace(path / file.name)
            else:
                stage.replace(path)
    except OSError as error:
        raise FeduqError(f"Cannot write {path}: {error.strerror}.") from error


def write_whole(path: Path, content: bytes) -> None:
    """Write a file atomically: after a crash or a power cut, it holds either what it held or all of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
    if os.name == "posix":  # the new name lasts only once its folder is on the disk
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _home(path: Path) -> Path:
    """Return the nearest existing place on the path. It is on the same file system, so a rename from it is atomic."""
    path = path.absolute()
    return path if path.is_dir() else next(parent for parent in path.parents if parent.exists())

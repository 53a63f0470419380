"""Writing files and folders whole or not at all, and checking beforehand that they can be written."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from feduq.errors import FeduqError, warn

CARD = "README.md"
CARD_MARK = "<!-- feduq wrote this model card, and replaces it together with the model. -->"
_SCRATCH = ".feduq-"  # begins the name of a folder in which output is staged


def check_free(path: Path, overwrite: bool, folder: bool = True) -> None:
    """Refuse a place that cannot be written, so that the user hears of it before the work."""
    with _explaining_failure(path):
        if path.exists():
            _refuse_special(path)
            if path.is_dir() != folder:
                raise FeduqError(f"{path} exists and is not a {'folder' if folder else 'file'}. Choose another.")
            if not overwrite and (not folder or any(not own.name.startswith(_SCRATCH) for own in path.iterdir())):
                raise FeduqError(f"{path} exists already. Choose another place, or pass --overwrite.")
        home = _home(path)
    if not home.is_dir() or not os.access(home, os.W_OK):
        raise FeduqError(f"Cannot write {path}: {home} is not a folder that you may write to.")


def check_folder(path: Path, overwrite: bool, *foreign: str) -> None:
    """Check an output folder as `check_free` does, and refuse it if it holds one of the files `foreign`.

    Those mark other kinds of output. A model and results cannot share a folder, since each has its own config.toml.
    """
    for mark in foreign:
        if os.path.exists(path / mark):
            raise FeduqError(f"{path} holds another kind of output ({mark}). Choose another folder.")
    check_free(path, overwrite)


@contextmanager
def staged(path: Path, overwrite: bool, folder: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    In a folder that exists, only the files written here are replaced: the user's own stay. A symbolic link stays too,
    and what it points to is written. What killed commands have staged in the same place is removed.
    """
    check_free(path, overwrite, folder)
    with _explaining_failure(path), _scratch(_home(path)) as scratch:
        stage, target = scratch / "output", Path(os.path.realpath(path))
        if folder:
            stage.mkdir()
        else:
            stage.touch()
        yield stage
        for file in filter(Path.is_file, stage.rglob("*") if folder else [stage]):
            with file.open("rb+") as written:  # some file systems report a full disk only now
                sync(written.fileno())
        check_free(path, overwrite, folder)  # another command may have written there meanwhile
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            _spare_own_readme(stage, target)
            _replace_files(stage, target, scratch / "earlier")
            _remove_abandoned(target, replaced=True)
        elif folder or overwrite or not _linked(stage, target):
            check_free(path, overwrite, folder)
            stage.replace(target)


def _linked(stage: Path, target: Path) -> bool:
    """Give the file a second name, unless that is taken or the file system cannot. A rename would replace a file."""
    with suppress(OSError):
        os.link(stage, target)
        return True
    return False


@contextmanager
def _scratch(home: Path) -> Iterator[Path]:
    """Yield a hidden folder in `home`. Its lock shows that it is in use, since the system frees that after a kill."""
    _remove_abandoned(home)
    _remove_abandoned(home.parent)  # from when `home` did not exist yet
    with tempfile.TemporaryDirectory(dir=home, prefix=_SCRATCH) as scratch, ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # on a file system without locks, nothing is removed either
            held.enter_context(FileLock(Path(scratch, "lock"), blocking=False))
        yield Path(scratch)


def _remove_abandoned(home: Path, replaced: bool = False) -> None:
    """Remove the scratch folders in `home` that hold output, and that no running command has locked.

    One whose command was killed while it replaced files holds the earlier ones. It stays until `home` is `replaced`.
    """
    for scratch in home.glob(f"{_SCRATCH}*"):
        with suppress(OSError, NotImplementedError):  # it is locked, or has just gone
            own = os.name != "posix" or scratch.lstat().st_uid == os.geteuid()
            # A command takes its lock before it makes "output", so a folder that has just been made is passed over.
            if own and not scratch.is_symlink() and (scratch / "output").exists():
                FileLock(scratch / "lock", blocking=False).acquire().lock.release()
                if replaced or not (scratch / "earlier").exists():
                    shutil.rmtree(scratch)


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    """Turn the block's error of the file system into one that names the output."""
    try:
        yield
    except OSError as error:
        raise FeduqError(f"Cannot write {path}: {error.strerror or error}.") from error


def _refuse_special(path: Path) -> None:
    """Refuse an existing place that is neither a file nor a folder, since a rename would put a file in its stead."""
    if not (path.is_file() or path.is_dir()):
        raise FeduqError(
            f"{path} is a pipe, a socket or a device, which feduq never replaces. Choose another place. "
            "Without --out, predict prints its answers, which you can redirect there."
        )


def _spare_own_readme(stage: Path, folder: Path) -> None:
    """Drop the model card from `stage` if it would replace a README that the user wrote."""
    own = folder / CARD
    if (stage / CARD).exists() and own.is_file() and CARD_MARK.encode() not in own.read_bytes():
        (stage / CARD).unlink()
        warn(f"{own} is your own file and stays, so this model has no card. For one, save it in another folder.")


def _replace_files(stage: Path, folder: Path, earlier: Path) -> None:
    """Move all files of `stage` into the folder, or none. Those that they replace wait in `earlier` meanwhile."""
    names = sorted(file.name for file in stage.iterdir())
    for name in names:
        if (folder / name).exists():
            _refuse_special(folder / name)
        if (folder / name).is_dir():
            raise FeduqError(
                f"{folder / name} is a folder, which feduq never replaces. Move it, or choose another place."
            )
    earlier.mkdir()
    try:
        for name in names:
            if os.path.lexists(folder / name):
                (folder / name).replace(earlier / name)
            (stage / name).replace(folder / name)
    except BaseException:
        for name in names:
            if not (stage / name).exists():
                (folder / name).replace(stage / name)
            if os.path.lexists(earlier / name):
                (earlier / name).replace(folder / name)
        raise


def write_whole(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Write a file atomically: after a crash or a power cut, it holds either what it held or all of `content`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    partial.unlink(missing_ok=True)  # one that a crash left would keep its own permissions
    with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(content)
        file.flush()
        sync(file.fileno())
    partial.replace(path)
    if os.name == "posix":  # the new name lasts only once its folder is on the disk
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            sync(folder)
        finally:
            os.close(folder)


def sync(descriptor: int) -> None:
    """Return once what was written to an open file or folder would outlast a power cut."""
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's own cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):  # as on a network drive
                raise
    os.fsync(descriptor)


def _home(path: Path) -> Path:
    """Return the nearest existing place on the path. It is on the same file system, so a rename from it is atomic."""
    path = Path(os.path.realpath(path))
    return path if path.is_dir() else next(parent for parent in path.parents if parent.exists())

"""A lock file, by which two processes keep from using the same folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from feduq.errors import FeduqError

_LOOK = 0.2  # seconds, far more than `is_held` keeps a lock that was free


@contextmanager
def exclusive(path: Path, refusal: str, patient: bool = False) -> Iterator[None]:
    """Hold a lock file, or raise `refusal` if it is held. The system frees it however the process ends.

    A lock that others look at with `is_held` must be `patient`.
    """
    try:
        held = FileLock(path, timeout=_LOOK if patient else 0).acquire()
    except OSError as error:
        raise FeduqError(
            refusal if isinstance(error, Timeout) else f"Cannot write {path}: {error.strerror}."
        ) from error
    with held:
        yield


def is_held(path: Path) -> bool:
    """Return whether a process holds the lock file. One that this account cannot open counts as held."""
    try:
        with FileLock(path, timeout=_LOOK):
            return False
    except OSError:
        return True


@contextmanager
def sole_use(folder: Path | None) -> Iterator[None]:
    """Keep other jobs from the folder while the block runs. The lock lies beside it, since it may not exist yet."""
    if folder is None:
        yield
        return
    lock = folder.resolve().with_name(f".{folder.resolve().name}.lock")
    made = [parent for parent in lock.parents if not parent.exists()]  # by taking the lock
    with exclusive(lock, f"Another job is writing to {folder}. Wait for it to end, or choose another folder."):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows keeps an open file, and filelock removes it there
                lock.unlink()
                for parent in made:
                    parent.rmdir()  # fails, as it should, once the job has written there

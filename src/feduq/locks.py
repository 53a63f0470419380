"""A lock file, by which two processes keep from using the same folder."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from feduq.errors import FeduqError


@contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Hold a lock file, or raise `refusal` at once if it is held. The system frees it however the process ends."""
    try:
        held = FileLock(path, blocking=False).acquire()
    except OSError as error:
        raise FeduqError(
            refusal if isinstance(error, Timeout) else f"Cannot write {path}: {error.strerror}."
        ) from error
    with held:
        yield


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

"""The features that a backbone has given, kept on disk under a hash of each row's content.

Features say much about their rows. So only those of a job that trains are kept, for the user alone, and not for good.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from contextvars import ContextVar
from datetime import date, timedelta
from hashlib import blake2b
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from feduq.errors import warn
from feduq.pretrained.backbone import Backbone

# Is given the places of the rows that the cache lacks, and yields some of them at a time with their features.
Compute = Callable[[list[int]], Iterable[tuple[Sequence[int], Tensor]]]

_DAYS = 30  # after which a file of features is removed
_KEEPING = ContextVar("keeping", default=False)


@contextmanager
def keeping_features() -> Iterator[None]:
    """Keep the features that the block computes. Elsewhere, the cache is only read."""
    before = _KEEPING.set(True)
    try:
        yield
    finally:
        _KEEPING.reset(before)


def cached_features(backbone: Backbone, contents: Iterable[bytes], compute: Compute) -> Tensor:
    """Return the features [N, D] of rows with these contents. Those that are new are computed once.

    Within `keeping_features`, each batch is kept as it comes, so a run that is stopped loses little.
    """
    keys = [blake2b(content, digest_size=16).digest() for content in contents]
    with closing(_Cache(backbone.identity)) as cache:
        found = {key: own for key, own in cache.read(keys).items() if _is_whole(own, backbone.width)}
        for places, features in compute(list({key: at for at, key in enumerate(keys) if key not in found}.values())):
            new = {keys[at]: row.tobytes() for at, row in zip(places, features.numpy(), strict=True)}
            if _KEEPING.get():
                cache.write(new)
            found |= new
    joined = np.frombuffer(bytearray().join(found[key] for key in keys), np.float32)
    return torch.from_numpy(joined).view(len(keys), backbone.width)


def _is_whole(stored: object, width: int) -> bool:
    """Whether this is `width` floats with a length of 1. SQLite does not notice damage within a value."""
    if not isinstance(stored, bytes) or len(stored) != 4 * width:
        return False
    with np.errstate(all="ignore"):
        return bool(abs(np.linalg.norm(np.frombuffer(stored, np.float32)) - 1) < 1e-3)


class _Cache:
    """One backbone's SQLite file. If it cannot be used, that is a warning, and features are computed without it."""

    def __init__(self, identity: str) -> None:
        from platformdirs import user_cache_path

        folder, stem = user_cache_path("feduq"), f"features-{blake2b(identity.encode(), digest_size=8).hexdigest()}"
        self._path = folder / f"{stem}.{date.today()}.sqlite"
        try:
            _remove_expired(folder)
            self._path = min(folder.glob(f"{stem}.*.sqlite"), default=self._path)
            if _KEEPING.get():
                folder.mkdir(0o700, parents=True, exist_ok=True)
                self._path.touch(0o600)  # the folder may have existed, and be open to others
            self._file = _connect(str(self._path) if self._path.exists() else ":memory:")
        except (OSError, sqlite3.Error) as error:
            self._give_up(error)

    def read(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        try:
            return dict(
                row for key in keys for row in self._file.execute("SELECT * FROM features WHERE key = ?", [key])
            )
        except sqlite3.Error as error:
            self._give_up(error)
            return {}

    def write(self, features: dict[bytes, bytes]) -> None:
        try:
            with self._file:
                self._file.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", features.items())
        except sqlite3.Error as error:
            self._give_up(error)

    def close(self) -> None:
        self._file.close()

    def _give_up(self, error: Exception) -> None:
        warn(f"The cache {self._path} cannot be used ({error}), so features are computed anew. Remove it if damaged.")
        self._file = _connect(":memory:")


def _remove_expired(folder: Path) -> None:
    """Remove the files of all backbones, unless their names say that they were begun within the last days."""
    recent = [f".{date.today() - timedelta(days)}." for days in range(-1, _DAYS)]  # from tomorrow, for time zones
    for file in folder.glob("features-*.sqlite*"):
        if not any(day in file.name for day in recent):
            file.unlink(missing_ok=True)


def _connect(path: str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=60)
    connection.execute("PRAGMA synchronous = OFF")
    connection.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, features BLOB)")
    return connection

"""Hashes that tell whether a data set has changed."""

from collections.abc import Iterator, Mapping
from hashlib import sha256
from typing import Any

import numpy as np

from feduq.data.image_files import ImageFiles, file_content
from feduq.data.rows import Chain, Rows
from feduq.data.tables.table import Table, plain_labels
from feduq.seeds import derive


def rows_checksum(rows: Rows) -> str:
    """Return a SHA-256 hash of all labels, groups and inputs.

    The items of a torch Dataset are not hashed, since they may be random.
    """
    hashed = sha256(_labels(rows))
    for piece in _pieces(rows.x):
        hashed.update(piece)
    return hashed.hexdigest()


def fingerprint(rows: Rows) -> str:
    """Return a quick hash of all labels and groups, and of the input of a few rows.

    That is enough to tell other rows, or another order of them.
    """
    x = rows.x[np.linspace(0, len(rows) - 1, min(len(rows), 32)).astype(np.int64)]
    hashed = sha256(_labels(rows))
    if isinstance(x, np.ndarray):
        hashed.update((x if x.dtype.names else x.astype("<f4")).tobytes())
    elif isinstance(x, Table):
        columns = sorted(x.cells.columns.items())[:16]
        hashed.update(repr([column.raw.take(x.rows).to_pylist() for _, column in columns]).encode())
    elif isinstance(x, ImageFiles):
        hashed.update(b"".join(x.contents()))
    return hashed.hexdigest()[:16]


def joint_fingerprint(fingerprints: Mapping[str, str]) -> int:
    """Return one hash of all workers' names and fingerprints."""
    return derive(*(f"{name} {own}" for name, own in fingerprints.items()))


def _labels(rows: Rows) -> bytes:
    y = None if rows.y is None else plain_labels(rows)
    return repr([None if part is None else part.tolist() for part in (y, rows.groups)]).encode()


def _pieces(x: Any) -> Iterator[Any]:
    if isinstance(x, np.ndarray):
        yield repr((x.shape, x.dtype)).encode()
        yield np.ascontiguousarray(x)
        return
    yield np.ascontiguousarray(x.rows)
    if isinstance(x, Chain):
        for part in x.sets:
            yield from _pieces(part)
    elif isinstance(x, Table):
        for name, column in sorted(x.cells.columns.items()):
            yield name.encode()
            yield from (buffer for buffer in column.raw.buffers() if buffer is not None)
    elif isinstance(x, ImageFiles):
        yield from map(file_content, x.files)

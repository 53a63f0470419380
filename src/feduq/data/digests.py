"""Telling whether a data set is still the same."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Any

import numpy as np

from feduq.data.pictures import Pictures
from feduq.data.rows import Chain, Rows
from feduq.data.tables.table import Table


def digest(rows: Rows) -> str:
    """Of a torch Dataset only the labels count, since its items may be random."""
    hashed = sha256(repr([None if part is None else part.tolist() for part in (rows.y, rows.groups)]).encode())
    for piece in _pieces(rows.x):
        hashed.update(piece)
    return hashed.hexdigest()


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
    elif isinstance(x, Pictures):
        yield from (content if isinstance(content, bytes) else content.read_bytes() for _, content in x.files)

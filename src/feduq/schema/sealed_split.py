"""A pinned site's held-out rows in its own copy of a model, in a form that only the site's rows open."""

from hashlib import shake_256

import numpy as np

from feduq.data.rows import Array, Index, Rows
from feduq.schema.fingerprint import encoded_fingerprint
from feduq.schema.schema import Schema

_CHECK = 8  # bytes of zeros in front, which show that the key was right


def sealed(schema: Schema, rows: Rows, held_out: Array) -> str:
    """Encrypt the mask `held_out` [N] under a hash of the rows. Rows that are too few for a hash give no text."""
    return _xor(schema, rows, bytes(_CHECK) + np.packbits(held_out).tobytes()).hex()


def unsealed(schema: Schema, rows: Rows, text: str) -> Index | None:
    """Return the indices of the held-out rows, or None if the text was not sealed with these rows."""
    content = _xor(schema, rows, bytes.fromhex(text))
    if not content.startswith(bytes(_CHECK)):
        return None
    return np.flatnonzero(np.unpackbits(np.frombuffer(content[_CHECK:], np.uint8)))


def _xor(schema: Schema, rows: Rows, content: bytes) -> bytes:
    # The model shows the hash of the rows in their own order, so the key is that of the reverse order.
    if (key := encoded_fingerprint(schema, rows.take(np.arange(len(rows))[::-1]))) is None:
        return b""
    return bytes(a ^ b for a, b in zip(content, shake_256(key.encode()).digest(len(content)), strict=True))

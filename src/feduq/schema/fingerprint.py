"""How a model knows a worker's rows again: by a hash of them all, and by a split that only those rows open."""

from hashlib import sha256, shake_256

import numpy as np

from feduq.data.checksums import fingerprint
from feduq.data.holdout import fold_of
from feduq.data.rows import Array, Rows
from feduq.schema.schema import Schema

_FEWEST_ROWS = 20  # the hash of fewer would confirm a guess at them
_INPUTS = 16


def encoded_fingerprint(schema: Schema, rows: Rows) -> str | None:
    """Hash the encoded targets of all rows in their order, and the encoded inputs of a few. Too few rows give None."""
    if len(rows) < _FEWEST_ROWS:
        return None
    if (backbone := schema.encoder.pretrained) and not backbone.lora:
        return fingerprint(rows)  # its features differ in their last digits each time that they are computed
    inputs = schema.store(rows.x[np.linspace(0, len(rows) - 1, _INPUTS).astype(np.int64)])
    return sha256(schema.task.encode(rows.labels).numpy().tobytes() + inputs.numpy().tobytes()).hexdigest()[:16]


_CHECK = 8  # bytes of zeros in front, which show that the key was right


def sealed(schema: Schema, rows: Rows, lots: Array, share: float, folds: int | None) -> str:
    """Encrypt each row's fold, or without folds whether it is held out, under a hash of the rows.

    Rows that are too few for a hash give no text.
    """
    sides = fold_of(lots, folds).astype("<u2") if folds else np.packbits(lots < share)
    return _xor(schema, rows, bytes(_CHECK) + sides.tobytes()).hex()


def unsealed(schema: Schema, rows: Rows, text: str, folds: int | None) -> Array | None:
    """Return lots [N] that put each row on its sealed side, or None if the text was not sealed with these rows."""
    content = _xor(schema, rows, bytes.fromhex(text))
    if not content.startswith(bytes(_CHECK)):
        return None
    if folds:
        return (np.frombuffer(content[_CHECK:], "<u2") + 0.5) / folds
    return 1.0 - np.unpackbits(np.frombuffer(content[_CHECK:], np.uint8), count=len(rows))


def _xor(schema: Schema, rows: Rows, content: bytes) -> bytes:
    # The model shows the hash of the rows in their own order, so the key is that of the reverse order.
    if (key := encoded_fingerprint(schema, rows.take(np.arange(len(rows))[::-1]))) is None:
        return b""
    return bytes(a ^ b for a, b in zip(content, shake_256(key.encode()).digest(len(content)), strict=True))

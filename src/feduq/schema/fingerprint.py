"""A hash of all rows of one worker together, by which a model knows them again in any file format."""

from hashlib import sha256

import numpy as np

from feduq.data.checksums import fingerprint
from feduq.data.rows import Rows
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

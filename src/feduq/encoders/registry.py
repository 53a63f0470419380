"""All encoders, by the kinds of input that they take."""

from typing import Any, get_args

from feduq.encoders.array import ArrayEncoder
from feduq.encoders.image import ImageEncoder
from feduq.encoders.table import TableEncoder

AnyEncoder = TableEncoder | ImageEncoder | ArrayEncoder

ENCODERS: dict[str, type[AnyEncoder]] = {
    kind: encoder for encoder in get_args(AnyEncoder) for kind in get_args(encoder.__annotations__["kind"])
}


def encoder_for(x: Any) -> AnyEncoder:
    """Return the encoder that takes these rows, as they were read. It has learnt nothing yet."""
    return next(filter(None, (encoder.of(x) for encoder in ENCODERS.values())))


def make_encoder(kind: Any, shape: tuple[int, ...], dtype: str) -> AnyEncoder:
    """Return an encoder for rows that a worker has described. It has learnt nothing yet."""
    return ENCODERS[kind](kind, shape, dtype)

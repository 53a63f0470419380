"""All encoders, by the kinds of input that they take."""

from typing import Any, get_args

from feduq.encoders.array import ArrayEncoder
from feduq.encoders.fields import Field, FieldsEncoder
from feduq.encoders.image import ImageEncoder
from feduq.encoders.pretrained_image import PretrainedImageEncoder
from feduq.encoders.table import TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder

AnyEncoder = (
    TableEncoder | ImageEncoder | ArrayEncoder | FieldsEncoder | TextEncoder | WindowEncoder | PretrainedImageEncoder
)

ENCODERS: dict[str, type[AnyEncoder]] = {
    kind: encoder for encoder in get_args(AnyEncoder) for kind in get_args(encoder.__annotations__["kind"])
}
DERIVED_KINDS = ("text", "window", "pretrained-image")  # which no rows have as they are read


def encoder_for(x: Any) -> AnyEncoder:
    """Return the encoder that takes these rows, as they were read. It has learnt nothing yet."""
    return next(filter(None, (encoder.of(x) for encoder in ENCODERS.values())))


def make_encoder(kind: Any, shape: tuple[int, ...], dtype: str, fields: tuple[Field, ...] = ()) -> AnyEncoder:
    """Return an encoder for rows that a worker has described. It has learnt nothing yet."""
    plain: Any = ENCODERS[kind]
    return FieldsEncoder.with_fields(fields) if fields else plain(kind, shape, dtype)

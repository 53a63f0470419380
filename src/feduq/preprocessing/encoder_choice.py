"""Choosing the encoder: one for the rows as they are, and from it one that reads through a backbone or in windows."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feduq.config.settings import Settings
from feduq.data.tables.recordings import series_columns
from feduq.encoders.array import ArrayEncoder, holds_signals
from feduq.encoders.feature import Feature
from feduq.encoders.pretrained_image import PretrainedImageEncoder
from feduq.encoders.registry import ENCODERS, AnyEncoder, make_encoder
from feduq.encoders.table import TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import FeduqError
from feduq.pretrained.backbone import Backbone
from feduq.statistics.profiles import InputFormat


def shared_encoder(formats: Mapping[str, InputFormat], settings: Settings) -> AnyEncoder:
    """Return the encoder that takes every worker's rows, or refuse rows that differ. It has learnt nothing yet."""
    # Image files take the shape of the arrays among the workers, if there are any.
    first, model = min(formats.items(), key=lambda item: item[1].resizes)
    for name, own in formats.items():
        if ENCODERS[own.kind] is not ENCODERS[model.kind] or not (
            own.resizes or (own.shape, own.fields) == (model.shape, model.fields)
        ):
            raise FeduqError(
                f"The workers' rows differ in shape: {first} holds {model.encoder}, but {name} holds {own.encoder}."
            )
    shape = tuple(np.max([own.shape for own in formats.values()], 0).tolist()) if model.resizes else model.shape
    if (
        settings.image_size
        and not settings.backbone
        and (model.kind, *shape[1:]) != ("image", settings.image_size, settings.image_size)
    ):
        raise FeduqError(f"image_size resizes image files, but {first} holds {model.encoder}.")
    if any(own.kind == "float" for own in formats.values()):
        return make_encoder("float", shape, "float32")
    return make_encoder(model.kind, shape, np.result_type(*{own.dtype for own in formats.values()}).name, model.fields)


def as_signals(encoder: AnyEncoder, settings: Settings) -> AnyEncoder:
    """Return the encoder that scales each channel by itself, if the rows are arrays C×T that go to `cnn1d`."""
    if isinstance(encoder, ArrayEncoder) and len(encoder.shape) == 2:
        return replace(encoder, by_channel=settings.model == "cnn1d" or holds_signals(encoder))
    return encoder


def as_floats(encoder: AnyEncoder) -> AnyEncoder:
    """Return the encoder that gives a built-in model an array as floats, where no scale is known."""
    return encoder.standardised([0.0], [1.0]) if isinstance(encoder, ArrayEncoder) and not encoder.mean else encoder


def derived_encoder(
    plain: AnyEncoder, settings: Settings, backbone: Backbone | None, text: Feature | None
) -> AnyEncoder:
    """Return the encoder that `window`, `backbone` and `text` ask for. `text` is what was learnt about that column."""
    table = plain if isinstance(plain, TableEncoder) else None
    if table and settings.window:
        return WindowEncoder.over(table, settings.window, series_columns(settings), settings.rows_ahead)
    if backbone is None:
        return plain
    backbone = replace(backbone, lora=settings.lora or 0)
    if table and settings.text:
        return TextEncoder.beside(table, text or Feature(settings.text, "text", missing=True), backbone)
    if table:
        raise FeduqError("Say which column of the table the backbone is to read, with text.")
    if plain.kind != "image" or settings.text:
        raise FeduqError(f"backbone reads images, or with text a table's column, but the data holds {plain}.")
    return PretrainedImageEncoder.reading_with(backbone, settings.image_size)

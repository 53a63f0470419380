"""Turning the encoder of the rows as they are into one that reads them through a backbone, or in windows."""

from dataclasses import replace

from feduq.config.settings import Settings
from feduq.data.tables.windows import series_columns
from feduq.encoders.pretrained_image import PretrainedImageEncoder
from feduq.encoders.registry import AnyEncoder
from feduq.encoders.table import Feature, TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import FeduqError
from feduq.pretrained.backbone import Backbone


def derived_encoder(
    plain: AnyEncoder, settings: Settings, backbone: Backbone | None, text: Feature | None
) -> AnyEncoder:
    """Return the encoder that `window`, `backbone` and `text` ask for. `text` is what was learnt about that column."""
    table = plain if isinstance(plain, TableEncoder) else None
    if table and settings.window:
        return WindowEncoder.over(table, settings.window, series_columns(settings))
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

"""The inputs of an ONNX graph for each kind of encoder, and the values that they take for rows that were read."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image

from feduq.data.image_files import ImageFiles
from feduq.data.rows import Array, Rows, as_given
from feduq.data.tables.table import Table
from feduq.encoders.array import ArrayEncoder
from feduq.encoders.fields import FieldsEncoder
from feduq.encoders.image import ImageEncoder
from feduq.encoders.pretrained_image import PretrainedImageEncoder
from feduq.encoders.table import TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import FeduqError
from feduq.inference.export.columns import InputColumn
from feduq.inference.export.graph import ROWS, Encoded, Graph, Value
from feduq.inference.export.table_inputs import TableInputs
from feduq.inference.export.text_inputs import text_inputs, tokens_of
from feduq.inference.export.tracing import Tensors, Traced
from feduq.inference.trained_model import TrainedModel
from feduq.pretrained.hugging_face import ImageModel

_WIDE = 100.0  # standard deviations from 0, past which float32 keeps too few digits of a value


def add_inputs(graph: Graph, model: TrainedModel, columns: Mapping[str, InputColumn], table: Table | None) -> Encoded:
    """Declare the graph's inputs, and encode them. `table` may have names that the model knows only by a digest."""
    encoder = model.schema.encoder
    if isinstance(encoder, TableEncoder):
        inputs = TableInputs(graph, model, columns, encoder if isinstance(encoder, WindowEncoder) else None)
        if isinstance(encoder, TextEncoder):
            return text_inputs(graph, encoder, inputs.encoded(table) if encoder.features else None, inputs.subgroups())
        return inputs.encoded(table)
    if isinstance(encoder, ImageEncoder):
        return Encoded(_image(graph, encoder))
    if isinstance(encoder, PretrainedImageEncoder):
        return Encoded(_pretrained_image(graph, encoder))
    if not isinstance(encoder, ArrayEncoder | FieldsEncoder):
        raise FeduqError(f"The model cannot be exported: ONNX has no encoding of {encoder}.")
    x = graph.input("x", _array_type(encoder), [ROWS, *encoder.shape])
    return Encoded(_standardised(x, encoder, _array_type(encoder)).cast(encoder.dtype) if encoder.mean else x)


def usable_rows(model: TrainedModel, rows: Rows) -> Rows:
    """Return those of the rows that the file can take. It takes only full windows, and cannot check their rate."""
    if isinstance(encoder := model.schema.encoder, WindowEncoder):
        return Rows(rows.origin, rows.x[np.array([not own for own in encoder.why_unreadable(rows.x)], bool)])
    return rows


def input_values(model: TrainedModel, columns: Mapping[str, InputColumn], rows: Rows) -> dict[str, Array]:
    """Return what a caller gives the file for these rows, by the inputs' names."""
    encoder, x = model.schema.encoder, rows.x
    if isinstance(encoder, TableEncoder):
        index = x.rows
        if isinstance(encoder, WindowEncoder):
            _, windows = encoder.windows(x)
            index = windows.rows[windows.places(encoder.window)]
        values = {column.input_name: column.values(x)[index] for column in columns.values()}
        return values | (tokens_of(encoder, x) if isinstance(encoder, TextEncoder) else {})
    if isinstance(encoder, ArrayEncoder):
        return {"x": np.asarray(as_given(x), _array_type(encoder))}
    if isinstance(encoder, PretrainedImageEncoder):
        if isinstance(x, ImageFiles):
            images = [*map(x.in_colour, range(len(x)))]
        else:
            images = [Image.fromarray(own[..., 0] if own.shape[2:] == (1,) else own) for own in as_given(x)]
        return {"x": _sized(encoder, images).permute(0, 2, 3, 1).contiguous().numpy()}
    stored = encoder.store(x).numpy()
    return {"x": stored[..., 0] if isinstance(encoder, ImageEncoder) and encoder.channels == 1 else stored}


def _array_type(encoder: ArrayEncoder | FieldsEncoder) -> str:
    wide = any(abs(mean) > _WIDE * std for mean, std in zip(encoder.mean, encoder.std, strict=True))
    return "float64" if wide else encoder.dtype


def _standardised(x: Value, encoder: ArrayEncoder | FieldsEncoder | ImageEncoder, dtype: str) -> Value:
    shape = (-1,) + (1,) * (len(encoder.shape) - 1)
    mean, std = (np.array(part, dtype).reshape(shape) for part in (encoder.mean, encoder.std))
    return (x - mean) / std


def _image(graph: Graph, encoder: ImageEncoder) -> Value:
    """Take images as [N, H, W] if they are grey and else as [N, H, W, C], and return the network's input."""
    channels, *size = encoder.shape
    if channels == 1:
        x = graph.input("x", encoder.dtype, [ROWS, *size]).unsqueeze(1)
    else:
        x = graph.input("x", encoder.dtype, [ROWS, *size, channels]).op("Transpose", perm=[0, 3, 1, 2])
    x = x.cast(np.float32)
    return _standardised(x, encoder, "float32") if encoder.mean else x / np.float32(255)


def _pretrained_image(graph: Graph, encoder: PretrainedImageEncoder) -> Value:
    """Take images of the backbone's size as [N, H, W, 3], and return its features, or under `lora` the pixels."""
    example, backbone = _sized(encoder, [Image.new("RGB", (32, 32))] * 2).float(), encoder.backbone.model
    assert isinstance(backbone, ImageModel)
    x = graph.input("x", np.uint8, [ROWS, *example.shape[2:], 3]).op("Transpose", perm=[0, 3, 1, 2]).cast(np.float32)
    if encoder.backbone.lora:
        return x

    def features(given: Tensors) -> Tensors:
        return {"x": backbone.features(backbone.inputs(given["pixels"])) * math.sqrt(encoder.backbone.width)}

    traced = Traced(graph, features, {"pixels": example.to(backbone.module.device)}, {"pixels": [0]})
    return traced("x", {"pixels": x})


def _sized(encoder: PretrainedImageEncoder, images: list[Image.Image]) -> torch.Tensor:
    """Return the images in colour and in the backbone's size, [N, 3, H, W] in bytes."""
    backbone = encoder.backbone.model
    assert isinstance(backbone, ImageModel)
    return backbone.pixels([image.convert("RGB") for image in images], encoder.side)

"""The part of an ONNX graph that turns a text's tokens into a frozen backbone's features, as `TextEncoder` does."""

import math

import numpy as np
import torch

from feduq.data.rows import Array
from feduq.data.tables.table import Table
from feduq.encoders.text import TextEncoder
from feduq.errors import FeduqError
from feduq.inference.export.graph import ROWS, Encoded, Graph, Value
from feduq.inference.export.tracing import Tensors, Traced
from feduq.pretrained.hugging_face import TextModel, padded

_INPUTS = ("input_ids", "attention_mask")


def text_inputs(graph: Graph, encoder: TextEncoder, table: Encoded | None, subgroups: Value | None) -> Encoded:
    """Declare the inputs for the tokens, and join their features to the encoded columns. A mask of zeros is a gap."""
    if encoder.backbone.lora:
        raise FeduqError(
            "The model cannot be exported: under lora, the network cuts each batch to its longest text, "
            "which torch cannot convert. Train without lora."
        )
    model, tokens = text_model(encoder), {name: graph.input(name, np.int64, [ROWS, "tokens"]) for name in _INPUTS}

    def features(given: Tensors) -> Tensors:
        return {"x": model.features(given) * math.sqrt(encoder.backbone.width)}

    example = model.inputs(padded([[1, 2, 3, 4, 1], [1, 2], [1, 3, 2]]).to(model.module.device))
    traced = Traced(graph, features, example, {name: [0, 1] for name in _INPUTS})
    blank = ~tokens["attention_mask"].any(1)
    parts = [blank.unsqueeze(1).cast(np.float32)] * encoder.text.missing
    parts.append(blank.unsqueeze(1).where(np.float32(0), traced("x", tokens)))
    gap, unseen = blank & (not encoder.text.missing), [blank & False] * 2
    if table and table.novel:
        parts, gap, unseen = [table.x, *parts], gap | table.novel[0], [*table.novel[1:]]
    metadata = {"max_length": str(model.most_tokens)}
    advice = (
        f'Give "{encoder.text.name}" as input_ids and attention_mask from the tokenizer of '
        f"{encoder.backbone.name}, padded on the right and cut to {model.most_tokens} tokens."
    )
    if prefix := encoder.backbone.reading.prefix:
        metadata["prefix"], advice = prefix, f"{advice} Put {prefix!r} before each text."
    return Encoded(
        graph.concat(parts, 1), (gap, *unseen), subgroups, metadata, advice, unreadable(model, tokens) & ~blank
    )


def unreadable(model: TextModel, tokens: dict[str, Value]) -> Value:
    """Return the mask that `TextModel.unreadable` gives."""
    ids, mask, (count, balance) = tokens["input_ids"], tokens["attention_mask"].op("Equal", 1), model.frame
    legibility = ids.graph.constant(model.legibility.astype(np.int8)).take(ids, 0).cast(np.int64)
    letters, unknown = ((legibility.op("Equal", sign) & mask).count(1) for sign in (1, -1))
    return ~((mask.count(1) >= count + 1.0) & (letters - unknown >= float(balance)))


def tokens_of(encoder: TextEncoder, table: Table) -> dict[str, Array]:
    """Return the inputs for the texts of a table's rows."""
    model, column = text_model(encoder), table.cells.column(encoder.text.name)
    texts = [str(cell).strip() for cell in column.raw.take(table.rows).to_pylist()]
    ids = padded(model.tokens(texts, model.most_tokens)[0])
    ids[torch.from_numpy(column.blank[table.rows])] = -1
    return {name: values.contiguous().numpy() for name, values in model.inputs(ids).items()}


def text_model(encoder: TextEncoder) -> TextModel:
    """Return the encoder's backbone."""
    model = encoder.backbone.model
    assert isinstance(model, TextModel)
    return model

"""The encoder for a table with a column of text, which a pretrained backbone reads."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor

from feduq.data.rows import Array
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature
from feduq.encoders.table import TableEncoder
from feduq.errors import Refusal, warn
from feduq.pretrained.backbone import Backbone
from feduq.pretrained.features import text_features, warn_of_long_texts
from feduq.pretrained.hugging_face import TextModel, padded

_WORDS = ("the", "a", "of", "and", "some", "very", "bread", "song", "goal", "question")
_TRAINED_TOKENS = 256  # of a text under `lora`, whose memory grows with their square


@dataclass(frozen=True)
class TextEncoder(TableEncoder):
    """Encodes a text beside a table's other columns, which `features` holds and which come first.

    They are followed by an indicator for an empty text, if training had one, and then by the text. Under a frozen
    backbone that is its features, scaled to a mean square of 1. Under `lora` it is its token ids, padded with -1.
    """

    kind: Literal["text"]  # type: ignore[assignment]
    _: KW_ONLY
    text: Feature
    backbone: Backbone

    @classmethod
    def of(cls, x: Any) -> None:
        return None

    @classmethod
    def beside(cls, table: TableEncoder, text: Feature, backbone: Backbone) -> Self:
        """Return the encoder for that text and the table's columns."""
        own = min(_TRAINED_TOKENS, _text_model(backbone).most_tokens) if backbone.lora else backbone.width
        shape, columns = (table.shape[0] + text.missing + own,), table.features
        return cls("text", shape, "float32", features=columns, binned=table.binned, text=text, backbone=backbone)

    def without_bins(self) -> Self:
        return self.beside(self._table.without_bins(), self.text, self.backbone)

    def __str__(self) -> str:
        return f'rows of a table with the text "{self.text.name}"'

    def check_values(self, x: Table) -> None:
        super().check_values(x)
        model, texts = _text_model(self.backbone), self._texts(x)
        warn_of_long_texts(model, [text for text in texts if text], self._most_tokens, x.cells.origin)
        if len(places := np.flatnonzero(self.unreadable(x))):
            warn(
                f"{x.cells.origin}: {len(places):,} of the texts are mostly unknown to the backbone's tokenizer, first "
                f"in row {x.cells.row_numbers[x.rows[places[0]]]}. They are never ok. Use a backbone that reads them."
            )
        if "" in texts and not self.text.missing:
            cell = x.cells.column(self.text.name).cell(int(x.rows[texts.index("")]))
            warn(f"{cell} is empty, as no text was in training.")

    def store(self, x: Table) -> Tensor:
        texts = self._texts(x)
        filled, present = [text for text in texts if text], torch.tensor([*map(bool, texts)], dtype=torch.bool)
        own = torch.full((len(x), self._tail), -1.0 if self.backbone.lora else 0.0)
        if self.backbone.lora:
            own[present] = padded(_text_model(self.backbone).tokens(filled, self._tail)[0], self._tail).float()
        else:
            own[present] = text_features(self.backbone, filled) * math.sqrt(self._tail)
        return torch.cat([self._table.store(x), *[~present[:, None]] * self.text.missing, own], 1)

    def feed(self, stored: Tensor) -> Tensor:
        if not self.features:
            return stored
        cut = stored.shape[1] - self.text.missing - self._tail
        return torch.cat([self._table.feed(stored[:, :cut]), stored[:, cut:]], 1)

    def expand(self, x: Tensor) -> Tensor:
        cut = self._table.shape[0]
        return torch.cat([self._table.expand(x[:, :cut]), x[:, cut:]], 1) if cut else x

    def winsorised(self, x: Tensor) -> Tensor:
        return self._table.winsorised(x[:, : self.distance_inputs]) if self.features else x

    def example(self, rows: int) -> Tensor:
        x = super().example(rows)
        if self.backbone.lora:
            x[:, -self._tail :] = padded([[1, 2 + row % 3] * 2 for row in range(rows)], self._tail)
        return x

    def example_columns(self, rows: int, rng: np.random.Generator) -> dict[str, Sequence[Any]]:
        return {self.text.name: [" ".join(rng.choice(_WORDS, row % 9)) for row in range(rows)]}

    def novel(self, x: Table) -> Array:
        found = super().novel(x)
        found[:, 0] |= x.cells.column(self.text.name).blank[x.rows] & (not self.text.missing)
        return found

    def why_unreadable(self, x: Table) -> list[str]:
        return [f"{self.settings['text']} is mostly unknown to the tokenizer"] * len(x)

    def unreadable(self, x: Table) -> Array:
        texts = self._texts(x)
        return _text_model(self.backbone).unreadable(texts, self._most_tokens) & np.array([*map(bool, texts)], bool)

    def backbone_features(self, x: Tensor, module: Any) -> Tensor:
        model = _text_model(self.backbone)
        features = model.features(model.inputs(x[:, -self._tail :].long()), module)
        return torch.cat([x[:, : -self._tail], features * math.sqrt(self.backbone.width)], 1)

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | {"text": self.text.name}

    @property
    def head_shape(self) -> tuple[int, ...]:
        return (self.module_shape[0] - self._tail + self.backbone.width,)

    @property
    def pretrained(self) -> Backbone:
        return self.backbone

    @property
    def columns(self) -> list[str]:
        return [*super().columns, self.text.name]

    @property
    def distance_inputs(self) -> int:
        return self._table.shape[0]

    def suits_relative_distance(self, classes: int) -> bool:
        return classes >= 20

    @cached_property
    def inputs_of(self) -> dict[Feature, slice]:
        return self._table.inputs_of | {self.text: slice(self._table.shape[0], self.shape[0])}

    @cached_property
    def _table(self) -> TableEncoder:
        return TableEncoder.with_features(self.features, self.binned)

    @property
    def _tail(self) -> int:
        """How many inputs the text itself takes."""
        return self.shape[0] - self._table.shape[0] - self.text.missing

    @property
    def _most_tokens(self) -> int:
        return self._tail if self.backbone.lora else _text_model(self.backbone).most_tokens

    def _texts(self, x: Table) -> list[str]:
        """Return the rows' texts without the spaces around them, and "" for a missing one."""
        column = x.cells.column(self.text.name)
        cells = column.raw.take(x.rows).to_pylist()
        return ["" if blank else str(cell).strip() for cell, blank in zip(cells, column.blank[x.rows], strict=True)]


def _text_model(backbone: Backbone) -> TextModel:
    if not isinstance(model := backbone.model, TextModel):
        raise Refusal(f"The backbone {backbone.name:.100} is for images, and cannot read text.")
    return model

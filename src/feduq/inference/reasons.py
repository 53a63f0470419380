"""Saying in words why a row is unfamiliar: for a table, by the columns that made it so and their usual values."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.statuses import Calibration
from feduq.data.rows import Array, parts_of
from feduq.data.tables.column_names import category, tidy
from feduq.data.tables.table import Table
from feduq.encoders.encoder import Encoder
from feduq.encoders.table import Feature, TableEncoder, feature_values, novel_cells
from feduq.errors import listing
from feduq.inference.model_outputs import ModelOutputs

_MOST_COLUMNS = 3
_LEAST_PART = 0.25  # of the largest column's part of the distance, for another to be named
_USUAL_STDS = 2  # around a number's mean
_USUAL_SHARE = 0.1  # of the rows, for a category


class Reasons:
    """Words the reasons for one model's unfamiliar rows."""

    def __init__(self, encoder: Encoder, calibration: Calibration, distance: Distance | None) -> None:
        self._encoder, self._calibration, self._distance = encoder, calibration, distance

    def of(self, x: Any, outputs: ModelOutputs, vectors: Tensor) -> list[str]:
        """Return a text for each of the unfamiliar rows `x`. `vectors` are those that their distances were taken on."""
        encoder = self._encoder
        if not isinstance(encoder, TableEncoder):
            return ["far from all training rows"] * len(x)
        features, parts = list(encoder.inputs_of), np.zeros((len(x), len(encoder.features)))
        if self._distance:
            shares = self._distance.shares(vectors, encoder.shape[0]).numpy()
            parts = np.add.reduceat(shares, [place.start for place in encoder.inputs_of.values()], 1)
        far = self._calibration.is_unfamiliar(np.zeros_like(outputs.novel), outputs.distances)
        texts: list[str] = []
        for table in parts_of(x):
            own = slice(len(texts), len(texts) + len(table))
            texts += self._of_table(table, features, parts[own], far[own])
        return texts

    def _of_table(self, table: Table, features: list[Feature], parts: Array, far: Array) -> list[str]:
        """Name the cells that training never saw and, in rows that are `far`, those with the largest `parts`."""
        flags = self._calibration.flags_novel
        novel = np.column_stack([(novel_cells(feature, table) & flags).any(1) for feature in features])
        order = np.argsort(-parts, 1)[:, :_MOST_COLUMNS]
        large = np.take_along_axis(parts, order, 1) >= _LEAST_PART * parts.max(1, keepdims=True)
        cells = {at: self._cells(features[at], table) for at in {*order[far].flat, *np.flatnonzero(novel.any(0))}}
        texts = []
        for row in range(len(table)):
            unseen = np.flatnonzero(novel[row]).tolist()
            largest = [at for at in order[row, large[row]].tolist() if far[row] and at not in unseen]
            odd = [at for at in largest if not cells[at][1][row]]
            phrases = [
                f"{features[at].name} is {cells[at][0][row]}{', which training never saw' * (at in unseen)}"
                f" ({self._usual[features[at]][0]})"
                for at in [*unseen, *odd][:_MOST_COLUMNS] or largest
            ]
            texts.append(("" if unseen or odd else "an unusual combination: ") + "; ".join(phrases))
        return texts

    def _cells(self, feature: Feature, table: Table) -> tuple[list[str], Array]:
        """Return each row's cell in words, and a mask of the rows whose cell is a usual one."""
        column, usual = table.cells.column(feature.name), self._usual[feature][1]
        if feature.kind == "category":
            words, codes = column.words
            texts = ["empty" if code < 0 else tidy(str(words[code]))[:40] for code in codes[table.rows]]
            return texts, np.array([category(text) in usual for text in texts])
        values = feature_values(feature, table)
        texts = ["empty" if np.isnan(value) else _shown(feature, value) for value in values.tolist()]
        return texts, (usual[0] <= values) & (values <= usual[1])

    @cached_property
    def _usual(self) -> dict[Feature, tuple[str, Any]]:
        """Each column's usual values, in words, and as a range or a list of categories."""
        assert isinstance(self._encoder, TableEncoder)
        inputs = self._encoder.shape[0]
        means = self._distance.mean_inputs(inputs).numpy() if self._distance else np.ones(inputs)
        return {
            feature: _usual_categories(feature, means[place]) if feature.kind == "category" else _usual_range(feature)
            for feature, place in self._encoder.inputs_of.items()
        }


def _usual_range(feature: Feature) -> tuple[str, tuple[float, float]]:
    low, high = (feature.mean + side * _USUAL_STDS * feature.std for side in (-1, 1))
    low = max(0.0, low) if feature.nonnegative else low
    # Two digits of the range's width, however far it lies from 0.
    digits = 1 - int(np.floor(np.log10(high - low)))
    return f"usually {_shown(feature, round(low, digits))} to {_shown(feature, round(high, digits))}", (low, high)


def _usual_categories(feature: Feature, shares: Array) -> tuple[str, list[str]]:
    """`shares` holds the share of the training rows in each of the feature's inputs."""
    names = [*feature.categories, *["#rarer"] * feature.rare, *["empty"] * feature.missing]
    order = np.argsort(-shares, kind="stable")
    usual = [names[at] for at in order if shares[at] >= min(_USUAL_SHARE, shares.max() / 2)]
    named = [name for name in usual if not name.startswith("#")]  # a hash stands for a name that stayed at its site
    return f"usually {listing(named, 4)}" if named else "no usual value is known", usual


def _shown(feature: Feature, value: float) -> str:
    return str(np.datetime64(int(np.floor(value)), "D")) if feature.kind == "date" else f"{value:z.12g}"

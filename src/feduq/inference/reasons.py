"""Saying in words why a row is unfamiliar: for a table, by the columns that made it so and their usual values."""

import calendar
import math
from dataclasses import replace
from functools import cache, cached_property
from itertools import compress
from typing import Any

import numpy as np
from torch import Tensor

from feduq.calibration.mahalanobis import Distance
from feduq.calibration.statuses import Thresholds
from feduq.data.rows import Array, parts_of
from feduq.data.tables.column_names import is_digest, tidy
from feduq.data.tables.table import Table
from feduq.encoders.encoder import Encoder
from feduq.encoders.feature import Feature, cell_values, feature_values, may_be_novel, novel_cells, rounded_range, shown
from feduq.encoders.table import TableEncoder
from feduq.encoders.text import TextEncoder
from feduq.encoders.window import WindowEncoder
from feduq.errors import listing
from feduq.inference.model_outputs import ModelOutputs

_FAR, _COMBINATION = "far from all training rows", "an unusual combination: "
_UNSURE = "the model is unusually unsure"
_IMPOSSIBLE = ", which lies outside what is possible"
_RARER = "#rarer"
_MOST_COLUMNS = 3
_LEAST_PART = 0.25  # of the largest column's part of the distance, for another to be named
_MOST_SPELT = 100  # values of a file, in which the spelling of the usual ones is looked for
_USUAL_STDS = 2  # around a number's mean, where its quantiles are not known
_USUAL_SHARE = 0.1  # of the rows, for a category
_PART_WORDS = {
    "weekday": list(calendar.day_name),
    "month": calendar.month_name[1:],
    "hour": [f"{hour}:00" for hour in range(24)],
}


class Reasons:
    """Words the reasons for one model's unfamiliar rows."""

    def __init__(self, encoder: Encoder, calibration: Thresholds, distance: Distance | None) -> None:
        self._encoder, self._calibration, self._distance = encoder, calibration, distance
        self._usual_range = cache(_usual_range)

    def of(self, x: Any, outputs: ModelOutputs, features: Tensor, inputs: Tensor) -> list[str]:
        """Return a text for each of the unfamiliar rows `x`. The first member made `features` of their `inputs`."""
        encoder = self._encoder
        vague = _UNSURE if outputs.distances is None else _FAR
        if not isinstance(encoder, TableEncoder):
            return [vague] * len(x)
        if isinstance(encoder, WindowEncoder):
            return [cells or vague for table in parts_of(x) for cells in self._of_windows(encoder, table)]
        if outputs.distances is None:
            return [cells or vague for cells in self._of_cells(x, outputs.novel)]
        places = {feature: place for feature, place in encoder.inputs_of.items() if feature.kind != "text"}
        columns, parts = list(places), np.zeros((len(x), len(places)))
        if self._distance and places:
            vectors = self._distance.vectors(features, inputs, encoder.distance_inputs)
            shares = self._distance.shares(vectors, encoder.distance_inputs).numpy()
            parts = np.add.reduceat(shares, [place.start for place in places.values()], 1)
        far = self._calibration.is_unfamiliar(np.zeros_like(outputs.novel), outputs.distances[:, 0]).numpy()
        texts: list[str] = []
        for table in parts_of(x):
            own = slice(len(texts), len(texts) + len(table))
            found = [_COMBINATION] * len(table)
            if columns:
                found = self._of_table(table, columns, parts[own], far[own], bool(outputs.novel[own].any()))
            texts += _with_text(encoder.text, table, found) if isinstance(encoder, TextEncoder) else found
        return texts

    def _of_windows(self, encoder: WindowEncoder, table: Table) -> list[str]:
        """Name the columns that are empty, stuck or unlike training's in each window, or give "" where none is."""
        (covered, windows), found = encoder.windows(table), [list[str]() for _ in range(len(table))]
        on, of_all = (*self._calibration.flags_novel, False), f"of the window's {encoder.window:,} rows"
        for feature in encoder.features:
            (gaps, repeats), limits = encoder.gaps_and_repeats(feature, covered, windows), encoder.limits(feature)
            for at in np.flatnonzero(gaps > limits[0]).tolist():
                found[at].append(f"{feature.name} is empty in {gaps[at]:,} {of_all}")
            odd = np.asarray((novel_cells(feature, covered)[:, 1:] & on[1:3]).any(1))
            latest = np.maximum.accumulate(np.where(odd, np.arange(len(odd)), -1))[windows.last]
            if len(rows := np.flatnonzero(named := windows.count(odd) > 0)):
                phrases, _ = self._phrases(feature, covered[latest[rows]], np.ones(len(rows), bool))
                for at, phrase, back in zip(
                    rows.tolist(), phrases, (windows.last - latest)[rows].tolist(), strict=True
                ):
                    found[at].append(f"{back:,} row{'s' * (back > 1)} earlier, " * bool(back) + phrase)
            for at in np.flatnonzero((repeats > limits[1]) & on[2] & ~named).tolist():
                found[at].append(f"{feature.name} is stuck in {repeats[at] + 1:,} {of_all}")
        return ["; ".join(own[:_MOST_COLUMNS]) + _others(len(own) - _MOST_COLUMNS) for own in found]

    def _of_cells(self, x: Any, novel: Array) -> list[str]:
        """Name the cells that training never saw, or give "" for a row that has none."""
        features, texts = list(self._encoder.table_features), []
        if not (features and novel.any()):
            return [""] * len(x)
        for table in parts_of(x):
            parts, far = np.zeros((len(table), len(features))), np.zeros(len(table), bool)
            texts += self._of_table(table, features, parts, far, True)
        return [own.removeprefix(_COMBINATION) for own in texts]

    def _of_table(self, table: Table, features: list[Feature], parts: Array, far: Array, any_novel: bool) -> list[str]:
        """Name the cells that training never saw and, in rows that are `far`, those with the largest `parts`."""
        novel = np.zeros(parts.shape, bool)
        kinds = [kind for kind, on in enumerate(self._calibration.flags_novel) if on]
        for at, feature in enumerate(features):
            if any_novel and may_be_novel(feature, table):
                novel[:, at] = novel_cells(feature, table)[:, kinds].any(1)
        large = far[:, None] & (parts >= _LEAST_PART * parts.max(1, keepdims=True))
        order = np.lexsort((-parts, ~novel))[:, :_MOST_COLUMNS]
        named = np.take_along_axis(novel | large, order, 1)
        phrases, odd = np.full(order.shape, "", object), np.zeros(order.shape, bool)
        for at in np.unique(order[named]).tolist():
            rows, places = np.nonzero(named & (order == at))
            phrases[rows, places], usual = self._phrases(features[at], table[rows], novel[rows, at])
            odd[rows, places] = novel[rows, at] | ~usual
        return [
            "; ".join(compress(own, odd)) if any(odd) else _COMBINATION + "; ".join(filter(None, own))
            for own, odd in zip(phrases.tolist(), odd.tolist(), strict=True)
        ]

    def _phrases(self, feature: Feature, table: Table, novel: Array) -> tuple[list[str], Array]:
        """Return each row's cell in words, with the usual values, and a mask of the rows whose cell is a usual one."""
        if feature.kind == "category":
            words, codes = feature.column_in(table).words
            texts = ["empty" if code < 0 else tidy(str(words[code]))[:40] for code in codes[table.rows].tolist()]
            usual = self._usual_categories[feature]
            spelt = {feature.listed(word): tidy(str(word)) for word in words[:_MOST_SPELT]}
            # A hash stands for a name that stayed at its site.
            names = [spelt.get(name, name) for name in usual if name != _RARER]
            usually = listing((name for name in names if not is_digest(name)), 4)
            is_usual = np.array([(text if text == "empty" else feature.listed(text)) in usual for text in texts])
        elif feature.part:
            return self._date_phrases(feature, table, novel)
        else:
            values, (low, high, usually) = feature_values(feature, table), self._usual_range(feature)
            texts = ["empty" if math.isnan(value) else shown(feature, value) for value in values.tolist()]
            is_usual = (low <= values) & (values <= high)
        remarks = [_remark(feature, text == "empty") * own for text, own in zip(texts, novel.tolist(), strict=True)]
        usually = usually and f" (usually {usually})"
        phrases = [f"{feature.title} is {text}{remark}{usually}" for text, remark in zip(texts, remarks, strict=True)]
        return phrases, is_usual

    def _date_phrases(self, feature: Feature, table: Table, novel: Array) -> tuple[list[str], Array]:
        """Return the same for a date of which only parts are read: an unusual part of each row, or else all parts."""
        parts = feature, *feature.parts
        ranges = [_usual_places(own) for own in parts]
        phrases, usual = [], []
        read = np.column_stack([feature_values(own, table) for own in parts])
        for values, day, unseen in zip(read, cell_values(feature, table).tolist(), novel.tolist(), strict=True):
            if (gap := math.isnan(day)) or unseen:
                cell = "empty" if gap else shown(replace(feature, part=None), day)
                phrases.append(f"{feature.name} is {cell}" + _remark(feature, gap) * unseen)
                usual.append(False)
                continue
            words = [_PART_WORDS[str(own.part)][int(value)] for own, value in zip(parts, values, strict=True)]
            odd = [
                f"{own.title} is {word} (usually {usually})"
                for own, word, value, (low, high, usually) in zip(parts, words, values, ranges, strict=True)
                if not low <= value <= high
            ]
            phrases.append(odd[0] if odd else f"{feature.name} is {', '.join(words)}")
            usual.append(not odd)
        return phrases, np.array(usual)

    @cached_property
    def _usual_categories(self) -> dict[Feature, list[str]]:
        """Each categorical column's usual values, the commonest first."""
        assert isinstance(self._encoder, TableEncoder)
        inputs, result = self._encoder.distance_inputs, {}
        means = (
            self._distance.mean_inputs(inputs).numpy() if self._distance and inputs else np.ones(self._encoder.shape[0])
        )
        for feature, place in self._encoder.inputs_of.items():
            if feature.kind == "category":
                names = [*feature.categories, *[_RARER] * feature.rare, *["empty"] * feature.missing]
                shares = np.array(feature.shares) if feature.shares else means[place]
                least = min(_USUAL_SHARE, shares.max() / 2)
                result[feature] = [names[at] for at in np.argsort(-shares, kind="stable") if shares[at] >= least]
        return result


def _others(count: int) -> str:
    return f"; and {count:,} more" if count > 0 else ""


def _remark(feature: Feature, gap: bool) -> str:
    """Return what makes a cell unfamiliar by itself."""
    if feature.declared and not gap:
        return ", which the schema does not declare"
    if feature.kind != "category" and not gap:
        return _IMPOSSIBLE
    # The model keeps no trace of a rare category, and so cannot tell it from a new one.
    may_be_rare = feature.declared or (feature.flags_rare and not gap)
    return ", which training saw rarely or never" if may_be_rare else ", which training never saw"


def _with_text(text: Feature, table: Table, reasons: list[str]) -> list[str]:
    """Name the text where it is empty as none was in training, or where no other column is unusual."""
    empty = table.cells.column(text.name).blank[table.rows].tolist()
    unusual = {
        True: f"{text.name} is empty" + ", which training never saw" * (not text.missing),
        False: f"{text.name} is unlike the texts in training",
    }
    return [unusual[gap] if own.startswith(_COMBINATION) else own for own, gap in zip(reasons, empty, strict=True)]


def _usual_places(part: Feature) -> tuple[int, int, str]:
    """Return the first and the last usual weekday, month or hour, and that range in words."""
    words = _PART_WORDS[str(part.part)]
    low, high = (int(np.clip(round(end), 0, len(words) - 1)) for end in _usual_range(part)[:2])
    return low, high, f"{words[low]} to {words[high]}"


def _usual_range(feature: Feature) -> tuple[float, float, str]:
    """Return the ends of a number's usual range, rounded to two digits of its width, and the range in words."""
    low, high = feature.usual or (feature.mean + side * _USUAL_STDS * feature.std for side in (-1, 1))
    low = max(0.0, low) if feature.nonnegative else low
    low, high = rounded_range(low, high, 2)
    return low, high, f"{shown(feature, low)} to {shown(feature, high)}"

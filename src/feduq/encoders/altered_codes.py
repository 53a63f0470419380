"""Noticing that a file spells a column's categories otherwise than training did, so that they would be misread.

A spreadsheet takes the leading zeros from codes, and an export from Stata or SPSS has either codes or their labels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feduq.data.codes import is_padded, paddings
from feduq.data.labels import plain
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import category, digest, is_digest, key
from feduq.encoders.feature import Feature
from feduq.errors import listing

_MANY = 20  # cells, from which it is no chance that they all lack something
_SLIPS = 0.1  # the share of the codes with leading zeros that may come without them


class Finding(NamedTuple):
    """What seems to have happened to a column, with advice, and whether the cells leave no doubt of it."""

    message: str
    certain: bool


@dataclass(frozen=True)
class AlteredCodes:
    """Judges a whole column against a categorical feature."""

    feature: Feature

    def __call__(self, column: Column) -> Finding | None:
        if not column.fits("number").any() and key(column.name) not in column.cells.labelled_numbers:
            return None
        return self._lost_zeros(column) or self._codes_for_labels(column) or self._labels_for_codes(column)

    def _lost_zeros(self, column: Column) -> Finding | None:
        """Find a 117 that may have been 0117, where the model knows both and the column shows a loss of zeros."""
        words, codes = column.spellings
        known, zeros = self.feature.places.keys(), set(self.feature.with_zeros)
        padded, ambiguous, lost = np.zeros((3, len(words) + 1), bool)  # the last is for a blank cell
        longer = {}
        for at, word in enumerate(map(category, words)):
            padded[at] = is_padded(word)
            for own in () if padded[at] else paddings(word)[1:]:
                names = {own, digest(own)}
                if known & names or zeros & names:
                    longer[at] = own
                    ambiguous[at] |= bool(known & names and known & {word, digest(word)})
                    lost[at] = not ambiguous[at]
        padded, ambiguous, lost = padded[codes], ambiguous[codes], lost[codes]
        signs, name = column.cells.signs_of_lost_zeros, key(column.name)
        if ambiguous.any():
            row = int(ambiguous.argmax())
            doubt = f'{column.cell(row)} may have been "{longer[codes[row]]}", which is another category.'
            signs.setdefault((name, "doubt"), doubt)
        if column.typed:
            signs[name, "cause"] = "it holds numbers and not text"
        elif lost.sum() > _SLIPS * (lost | padded).sum():
            row = int(lost.argmax())
            cause = f'row {column.cells.row_numbers[row]} has "{words[codes[row]]}" for "{longer[codes[row]]}"'
            signs.setdefault((name, "cause"), cause)
        if (name, "doubt") not in signs:
            return None
        doubt = signs[name, "doubt"]
        advice = "Take the codes from their source as text, with their zeros. In pandas, read them with dtype=str."
        if (name, "cause") in signs:
            return Finding(f"{doubt} The column has lost its leading zeros: {signs[name, 'cause']}. {advice}", True)
        if ambiguous.sum() >= _MANY and not padded.any():
            return Finding(f"{doubt} No code here has leading zeros, so they may have been lost. {advice}", False)
        return None

    def _codes_for_labels(self, column: Column) -> Finding | None:
        """Find a column of numbers, where the model knows words."""
        if not (column.fits("number") | column.void).all():
            return None
        words, codes = column.spellings
        present, known = np.unique(codes[~column.void]).tolist(), self.feature.categories
        if not (unlisted := [words[at] for at in present if self.feature.listed(words[at]) is None]):
            return None
        labels = [name for name in known if not is_digest(name) and any(map(str.isalpha, name))]
        worded = 2 * len(labels) > len(known)
        hidden = any(map(is_digest, known)) and len(unlisted) == len(present) and (~column.void).sum() >= _MANY
        if not worded and not hidden:
            return None
        return Finding(
            f'{column.cells.origin}, column "{column.name}" holds only numbers ({listing(unlisted, 4)}), but in '
            f"training it held {f'words ({listing(labels, 4)})' if worded else 'other values'}. If these are the codes "
            "behind the value labels of a Stata or SPSS file, pass that file, or export it with its labels.",
            worded and len(unlisted) > 1,
        )

    def _labels_for_codes(self, column: Column) -> Finding | None:
        """Find a value label that the model knows only by the code behind it."""
        if (numbers := column.cells.labelled_numbers.get(key(column.name))) is None:
            return None
        words, codes = column.spellings
        for at, row in zip(*np.unique(codes, return_index=True), strict=True):
            if at >= 0 and not self.feature.listed(words[at]) and self.feature.listed(code := plain(numbers[row])):
                return Finding(
                    f"{column.cell(row)} is a value label, but training had the code behind it, {code}. Save the "
                    "file without that column's value labels, or as CSV with its codes.",
                    True,
                )
        return None

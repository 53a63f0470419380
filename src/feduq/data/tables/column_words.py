"""Reading a column as words: categories, classes and groups, among them codes with leading zeros."""

import re
from collections import Counter
from functools import cached_property

import numpy as np

from feduq.data.codes import LONGEST_NUMBER, is_padded, without_zeros
from feduq.data.labels import Label, plain
from feduq.data.rows import Index
from feduq.data.tables.column_names import tidy
from feduq.data.tables.parsed_column import ParsedColumn


class ColumnWords(ParsedColumn):
    """A column as its distinct values."""

    @cached_property
    def words(self) -> tuple[list[Label], Index]:
        """The column's distinct values, and each row's index among them [rows], which is -1 for a blank cell.

        1 and 1.0 are one value. So are 0117 and 117, unless they are `twins`.
        """
        words, codes = self.spellings
        return [word if word in self.twins else without_zeros(word) for word in words] if self.padded else words, codes

    @cached_property
    def twins(self) -> set[Label]:
        """The codes that stand beside another with more or fewer leading zeros. With epsilon, no row may make one."""
        if not self.padded or self.cells.private:
            return set()
        words = {word for word in self.spellings[0] if not isinstance(word, bool)}
        uses = Counter(map(without_zeros, words))
        return {word for word in words if uses[without_zeros(word)] > 1}

    def told_words(self, min_rows: int) -> tuple[list[Label], Index]:
        """Return `words`, but keep twins apart only if two have that many rows. A name would tell of a rarer twin."""
        words, codes = self.words
        if not self.twins or min_rows <= 1:
            return words, codes
        rows = Counter[Label]()
        for word, count in zip(words, np.bincount(codes + 1, minlength=len(words) + 1)[1:].tolist(), strict=True):
            rows[word] += count
        common = Counter(without_zeros(word) for word in self.twins if rows[word] >= min_rows)
        return [word if common[bare := without_zeros(word)] > 1 else bare for word in words], codes

    @cached_property
    def padded(self) -> bool:
        """Whether some cell is a number with leading zeros."""
        return bool(self.matching(r"^0\d").any()) and any(map(is_padded, self.spellings[0]))

    @cached_property
    def spellings(self) -> tuple[list[Label], Index]:
        """As `words`, but a number with leading zeros is always a text that has them. A model's codes match these."""
        found, codes = self._distinct
        if self.typed:
            words = [plain(value) for value in found.to_pylist()]
        else:
            numbers = np.full(len(found) + 1, np.nan)
            numbers[codes] = self._numbers.readings[0]
            pairs = zip(found.to_pylist(), numbers.tolist(), strict=False)
            words = [_word(text) if np.isnan(n) or len(text) > LONGEST_NUMBER else _code(text, n) for text, n in pairs]
        return words, np.where(self.blank, -1, codes)


def _word(text: str) -> Label:
    return {"true": True, "false": False}.get(text.lower(), tidy(text))


def _code(text: str, number: float) -> Label:
    """Return the number that a text spells, or with leading zeros those and the number."""
    if not text.startswith("0") or not (zeros := re.match(r"0+(?=[0-9])", text)):
        return plain(number)
    return code if is_padded(code := f"{zeros[0]}{plain(number)}") else plain(number)

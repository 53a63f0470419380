"""Recognising the rows right below a header that describe the columns: units, labels, or a survey's questions."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.number_and_date_parsing import parse_dates, parse_numbers, parse_times
from feduq.data.tables.parsed_column import MISSING_WORDS, NO_NUMBER
from feduq.errors import FeduqError, warn

_MOST, _SAMPLE = 3, 100  # such rows, and the rows that they are compared with
_ENOUGH = 20  # rows, before a word that does not recur says anything
_GAPS = {*MISSING_WORDS, *NO_NUMBER}
_IMPORT_ID = re.compile(r"""\{\s*['"]importid['"]""")  # Qualtrics' last header row
_PLAIN_NUMBER = re.compile(r"\s*-?\d[\d.,/:%-]*\s*")
_LIKE_A_NUMBER = re.compile(r"[<>≤≥~=+\- ]*[.,]?\d")


def second_header_rows(cells: Cells) -> int:
    """Return how many of a table's first rows belong to its header, and warn of them. With epsilon, refuse them."""
    columns = [column.raw[:_SAMPLE] for column in cells.columns.values()]
    texts = [own for own in columns if _is_text(own)]
    if len(cells) < 3 or not texts or any(map(_begins_with_data, texts)):
        return 0
    most = min([_MOST, len(cells) - 2, *(_leading_gaps(own) for own in columns if not _is_text(own))])
    words = [[(cell or "").strip().casefold() for cell in own.to_pylist()] for own in texts] if most else []
    count = max((row + 1 for row in range(most) for own in words if _IMPORT_ID.match(own[row])), default=0)
    while count < most and len(columns) > 1 and _describes([(own[count], own[most:]) for own in words]):
        count += 1
    for row in range(count):
        word = next((own[row].as_py() for own in texts if own[row].as_py()), "")
        where, what = f"{cells.origin}, row {cells.row_numbers[row]}", f'looks like a second header: "{word:.40}"'
        if is_private(cells.settings):
            raise FeduqError(f"{where} {what}. With epsilon, feduq does not guess. Delete it, or move it down.")
        warn(f"{where} is left out, since it {what}.")
    return count


def _begins_with_data(values: pa.Array) -> bool:
    """Whether the first of several different cells is plainly a number. That settles most tables quickly."""
    return bool(_PLAIN_NUMBER.fullmatch(values[0].as_py() or "")) and len(values.unique()) > 1


def _is_text(values: pa.Array) -> bool:
    return values.type in (pa.large_string(), pa.string())


def _leading_gaps(values: pa.Array) -> int:
    return int(np.append(values.is_null().to_numpy(zero_copy_only=False), False).argmin())


def _describes(columns: Sequence[tuple[str, list[str]]]) -> bool:
    """Whether a row describes the columns, given each one's cell in it and the cells further down.

    No cell may be a value. One must be a word above quantities, or two must be phrases above a few short answers.
    A column with one value throughout may have been filled down over such a row, and then two words are needed.
    """
    filled = [(cell, [own for own in below if own not in _GAPS]) for cell, below in columns if cell not in _GAPS]
    telling = [(cell, below) for cell, below in filled if set(below) != {cell}]
    if not telling or any(cell in below for cell, below in telling) or _quantities([own for own, _ in telling]).any():
        return False
    words = phrases = 0
    for cell, below in telling:
        words += bool(below and not _LIKE_A_NUMBER.match(cell) and _quantities(below).all())
        few = len(below) >= _ENOUGH and 4 * len(set(below)) <= len(below)
        phrases += few and len(cell.split()) > max(len(own.split()) for own in below)
        if words > (len(telling) < len(filled)) or phrases >= 2:
            return True
    return False


def _quantities(words: list[str]) -> np.typing.NDArray[np.bool_]:
    """Return a mask of the words that are numbers, dates or times."""
    text = pa.array([word.upper() for word in words], pa.large_string())
    found = ~np.isnan(parse_numbers(text, rowwise=True).readings[0])
    if not found.all():
        found |= ~np.isnan(parse_dates(text).readings[0]) | ~np.isnan(parse_times(text))
    return found

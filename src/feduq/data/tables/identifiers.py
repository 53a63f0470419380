"""Recognising the columns that may identify a person: identifiers, row numbers and free text."""

import re

import numpy as np

from feduq.data.tables.cells import Column

_NAMES_A_ROW = re.compile(
    r"\b(id|uuid|guid|mrn|ssn|identifier|pseudonym)\b|^unnamed \d+$|^index( level \d+)?$"
    r"|^(patient|subject|(tele)?phone)$"
    r"|^(patient|subject|person|record|case|sample|user|customer|row|nhs|hospital|insurance|account|phone)"
    r" ?(id|no|nr|num|number|code)$"
)
_ADDRESS = re.compile(r"\w@[\w-]+\.\w")
_NAMES_A_PERSON = re.compile(
    r"^((first|last|full|given|family|sur|patient|customer|user) ?)?name$|\b(patient|subject|e ?mail|phone|address)$"
)
_NAMES_TEXT = re.compile(r"\b(notes?|comments?|remarks?|free ?text)$")
_ENOUGH = 20  # rows, before the values alone can tell an identifier
# These differ from row to row, but name no one, and so a site keeps them open.
ROW_NUMBER, EXACT_TIMES = HARMLESS = "a row number", "times that differ from row to row"


def spoken(name: str) -> str:
    """Return the words of a column's name in lower case, however it joins them."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def identifying(column: Column) -> str | None:
    """Return "an identifier", `ROW_NUMBER`, `EXACT_TIMES` or "free text" if the column looks like one, or None."""
    name, numeric = spoken(column.name), column.mostly("number")
    by_name = "an identifier" if _NAMES_A_ROW.search(name) else None
    if column.mostly("date") or (numeric and not by_name):
        return ROW_NUMBER if numeric and _counts_rows(column) else None
    words, codes = column.words
    counts = np.bincount(codes[codes >= 0], minlength=len(words))
    texts = [str(word) for word, count in zip(words, counts, strict=True) if count]
    if len(texts) == 2 and max(map(len, texts)) <= 5:
        return None  # a yes or no, as under has_id
    length = sum(len(text.split()) for text in texts) / max(1, len(texts))
    if _NAMES_TEXT.search(name) or length >= 5:
        return "free text"
    mostly_different = 2 * len(texts) > counts.sum() >= _ENOUGH or len(texts) == counts.sum() >= 8
    if mostly_different and not by_name and holds_times(column):
        return EXACT_TIMES
    if by_name or _NAMES_A_PERSON.search(name) or mostly_different or any(map(_ADDRESS.search, texts)):
        return "free text" if length >= 3 else "an identifier"
    return None


def holds_times(column: Column) -> bool:
    """Whether the column holds times of day or durations."""
    return column.mostly("time") and not column.has_ratios


def has_repeats(column: Column) -> bool:
    """Whether the column has clearly fewer distinct values than filled cells, so that rows share a value."""
    return 0 < len(column.words[0]) < 0.8 * int((~column.blank).sum())


def _counts_rows(column: Column) -> bool:
    """Whether the column looks like row numbers: whole numbers without a repeat, and with few gaps."""
    numbers = column.parsed("number").readings[0]
    if (first := numbers[:_ENOUGH][column.fits("number", slice(_ENOUGH))]).size > np.unique(first.round()).size:
        return False  # most columns end here
    values = numbers[column.fits("number")]
    dense = len(values) >= _ENOUGH and np.ptp(values) < 1.2 * len(values)
    return bool(dense and (values == values.round()).all() and len(np.unique(values)) == len(values))

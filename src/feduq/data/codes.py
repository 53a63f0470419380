"""Codes with leading zeros. 0117 and 117 may be two codes, or one from which a spreadsheet has taken the zero."""

import re
from collections.abc import Callable

LONGEST_NUMBER = 15  # characters; a longer run of digits is a code that float64 would round, and so only text
_NUMBER = re.compile(r"(0*)(0|[1-9][0-9]*)(\.[0-9]+)?")


def unpadded(text: str) -> str:
    """Return a number without its leading zeros, and any other text as it is."""
    number = _NUMBER.fullmatch(text) if len(text) <= LONGEST_NUMBER else None
    return text[number.end(1) :] if number else text


def is_padded(word: object) -> bool:
    """Whether this is a number with leading zeros."""
    return isinstance(word, str) and word.startswith("0") and unpadded(word) != word


def without_zeros(word: bool | int | float | str) -> bool | int | float | str:
    """Return a number with leading zeros as that number, and any other word as it is."""
    return (float if "." in str(word) else int)(word) if is_padded(word) else word


def paddings(text: str) -> list[str]:
    """Return a number with each count of leading zeros, and any other text alone."""
    if len(text) > LONGEST_NUMBER or not _NUMBER.fullmatch(text):
        return [text]
    bare = unpadded(text)
    return [bare.zfill(width) for width in range(len(bare), LONGEST_NUMBER + 1)]


def known_spelling(name: str, known: Callable[[str], bool]) -> str:
    """Return the name if it is `known`, or else the one known name that differs from it only in leading zeros.

    If there are none or several, return the name.
    """
    found = [name] if known(name) else [*filter(known, paddings(name))]
    return found[0] if len(found) == 1 else name

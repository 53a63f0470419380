"""Regular expressions, in the syntax of RE2, for the spellings that feduq's readers take as one value.

ONNX can neither trim a string nor fold its case without a locale, but it can match such an expression.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from functools import cache

import numpy as np

from feduq.data.codes import LONGEST_NUMBER, unpadded
from feduq.data.tables.parsed_column import MISSING_WORDS
from feduq.inference.export.graph import Value

_SPACE = r"[\s\p{Z}\x{feff}\x{200b}-\x{200f}\x{ad}]"
_PLAIN_NUMBER = re.compile(r"(-?)(0|[1-9]\d*)(\.\d*[1-9])?")
_ANY_NUMBER = r"\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?\s*"


def is_missing(strings: Value, marks: Sequence[str]) -> Value:
    """Return a mask of the strings that are empty, or a common word for missing, or one of the user's `marks`."""
    sodium = strings.op("RegexFullMatch", pattern=f"{_SPACE}*Na{_SPACE}*")
    common = _among(strings, MISSING_WORDS) & ~sodium
    return common | _among(strings, [mark.casefold() for mark in marks]) if marks else common


def index_among(strings: Value, names: Sequence[str | None]) -> Value:
    """Return each string's index among the categories `names`, or -1. A name that is None matches nothing.

    One expression finds each bit of the index, so that many categories need few passes over the strings.
    """
    uses = Counter(unpadded(name) for name in names if name is not None)
    bits, twins = [], {name for name, count in uses.items() if count > 1}
    for bit in range(max(1, len(names).bit_length())):
        having = [name for number, name in enumerate(names, 1) if number >> bit & 1 and name is not None]
        bits.append(_among(strings, having, twins).cast(np.int64) * 2**bit)
    return sum(bits[1:], bits[0]) - 1


def as_numbers(strings: Value) -> Value:
    """Return the numbers that the strings spell, and NaN for any other string."""
    return strings.op("RegexFullMatch", pattern=_ANY_NUMBER).where(strings, "nan").cast(float)


def _among(strings: Value, names: Iterable[str], twins: Container[str] = ()) -> Value:
    choices = "|".join(_spellings(name, unpadded(name) in twins) for name in names) or r"\b\B"  # which matches nothing
    return strings.op("RegexFullMatch", pattern=f"(?i){_SPACE}*(?:{choices}){_SPACE}*")


def _spellings(name: str, has_twin: bool) -> str:
    """Return the expression for a category's name, whose case is folded.

    A number may have any zeros at its end, and at its start too unless another name differs from it only in those.
    """
    if len(name) <= LONGEST_NUMBER and (number := _PLAIN_NUMBER.fullmatch(unpadded(name))):
        sign, whole, fraction = number.groups()
        zeros = name.removesuffix(number[0]) + "0?" * bool(fraction and whole == "0") if has_twin else "0*"
        start = (sign or r"\+?") + zeros + ("" if fraction and whole == "0" else whole)
        return start + (rf"\{fraction}0*" if fraction else r"(?:\.0*)?")
    return "".join(map(_piece, _pieces().findall(name)))


def _piece(text: str) -> str:
    """Return the expression for one character, or for several that one character's case is folded to."""
    if text == " ":
        return f"{_SPACE}+"
    forms = dict.fromkeys([text, unicodedata.normalize("NFD", text), _unfolded().get(text, text)])
    escaped = ["".join(own if own.isalnum() else rf"\x{{{ord(own):x}}}" for own in form) for form in forms]
    return escaped[0] if len(escaped) == 1 else f"(?:{'|'.join(escaped)})"


@cache
def _unfolded() -> dict[str, str]:
    """Return the letters that are folded to several, such as ß, by what they become. RE2 folds one to one."""
    return {own.casefold(): own for own in map(chr, range(0x2000, 0x80, -1)) if len(own.casefold()) > 1}


@cache
def _pieces() -> re.Pattern[str]:
    return re.compile("|".join([*sorted(_unfolded(), key=len, reverse=True), "."]), re.DOTALL)

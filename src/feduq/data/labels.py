"""Normalising and matching class labels. 1, 1.0 and "1" are one label, however a worker's file spells it."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from feduq.data.codes import known_spelling
from feduq.data.rows import Array, Index

Label = bool | int | float | str
_TRUTHS = dict.fromkeys(["y", "yes", "true"], True) | dict.fromkeys(["n", "no", "false"], False)


def plain(label: object) -> Label:
    """Return the label as a JSON value. A whole float becomes an int."""
    value = label.item() if isinstance(label, np.generic) else label
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, Label) else str(value)


def shared_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """Return the labels sorted and without repeats, which is the order of the classes.

    If any is text, all become text.
    """
    found = list(labels)
    if any(isinstance(label, str) for label in found):
        return tuple(sorted({str(label) for label in found}))
    return tuple(sorted(set(found)))


def distinct(y: Array) -> tuple[list[Label], Index]:
    """Return the labels that occur in `y`, and each row's index among them, [N]."""
    codes, found = pd.factorize(y)
    is_plain = y.dtype.kind in "biuU" or (y.dtype.kind == "f" and not (found == found.round()).any())
    return (found.tolist() if is_plain else [*map(plain, found.tolist() if y.dtype.kind == "f" else found)]), codes


def group_keys(groups: Array) -> tuple[list[str], Index]:
    """Return the groups that occur and each row's index among them, [N].

    Each group is given as case-folded text, by which every split knows it however it is spelt.
    """
    found, codes = distinct(groups)
    return [str(group).casefold() for group in found], codes


def positions(y: Array, classes: Sequence[Label], any_zeros: bool = True) -> Index:
    """Return each row's index in `classes`, [N], or -1 where its label is no class."""
    found, codes = distinct(y)
    return np.array(places(found, classes, any_zeros), np.int64)[codes]


def loosely(label: Label) -> str:
    """Return a label without the differences that come of typing it: its case, and a final dot."""
    return str(label).casefold().removesuffix(".")


def truth_of(label: Label) -> bool | None:
    """Return True for a spelling of yes, False for one of no, and None for any other label."""
    return _TRUTHS.get(loosely(label))


def meaning_among(labels: Iterable[Label]) -> Callable[[Label], object]:
    """Return a function that gives one value for all spellings of a label, as `loosely` does, and of yes and of no.

    Beside other single letters, as in X, Y and Z, the letters Y and N stand for themselves.
    """
    letters = any(len(text := loosely(label)) == 1 and text.isalpha() and text not in _TRUTHS for label in labels)
    return lambda label: text if len(text := loosely(label)) == 1 and letters else _TRUTHS.get(text, text)


def places(labels: Iterable[Label], classes: Sequence[Label], any_zeros: bool = True) -> list[int]:
    """Return each label's index in `classes`, or -1.

    A label that matches no class exactly may match `loosely`, or else by `meaning_among`. With `any_zeros`, it
    also matches the one class that differs from it only in leading zeros.
    """
    known: dict[Label, int] = {label: place for place, label in enumerate(classes)}
    known |= {str(label): place for label, place in known.items()}

    labels = list(labels)
    forms = loosely, meaning_among([*labels, *classes])

    def find(label: Label) -> int:
        text = known_spelling(str(label), known.__contains__) if any_zeros else str(label)
        matches = (at for form in forms for at, name in enumerate(classes) if form(name) == form(text))
        return known[text] if text in known else next(matches, -1)

    return [known[label] if label in known else find(label) for label in labels]

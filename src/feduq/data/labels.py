"""Class labels. 1, 1.0 and "1" are one label, however a worker's file spells it."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from feduq.data.rows import Array, Index

Label = bool | int | float | str


def plain(label: object) -> Label:
    """The label as a JSON value."""
    value = label.item() if isinstance(label, np.generic) else label
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, Label) else str(value)


def spell(label: object) -> str:
    """The text by which labels are matched."""
    return str(plain(label))


def shared_order(labels: Iterable[Label]) -> tuple[Label, ...]:
    """All workers' labels, once each and sorted. If any is text, all are."""
    found = list(labels)
    if any(isinstance(label, str) for label in found):
        return tuple(sorted({spell(label) for label in found}))
    return tuple(sorted(set(found)))


def positions(y: Array, classes: Sequence[Label]) -> Index:
    """Each row's place in `classes`, or -1."""
    places: dict[Label, int] = {label: place for place, label in enumerate(classes)}
    places |= {spell(label): place for label, place in places.items()}
    codes, found = pd.factorize(y)
    known = [places.get(plain(label), places.get(spell(label), -1)) for label in found]
    return np.array(known, np.int64)[codes]

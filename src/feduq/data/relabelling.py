"""Applying the settings that change or remove labels after reading: `positive` and `ood_classes`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from feduq.config.settings import DataSettings
from feduq.data.labels import distinct, positions
from feduq.data.rows import Array, Rows
from feduq.data.tables.table import target_column
from feduq.errors import listing, warn
from feduq.progress import log

Sets = dict[str, Rows]


def _among(rows: Rows, labels: Sequence[str]) -> Array:
    """Return a mask of the rows with one of these labels. 117 names 0117 too, in a table that has no such pair."""
    target = target_column(rows)
    return positions(rows.labels, labels, any_zeros=bool(target and not target.twins)) >= 0


def relabelled(sets: Mapping[str, Rows], settings: DataSettings) -> tuple[Sets, Sets]:
    """Apply `ood_classes` and `positive` to the data sets, and return two dicts of data sets by name.

    The first holds the given sets without the rows of `ood_classes`, and with labels of 0 and 1 if `positive` is set.
    The second holds the removed rows as one set, and is empty if there are none.
    """
    kept, aside = dict(sets), []
    if settings.ood_classes:
        for name, rows in sets.items():
            is_ood = _among(rows, settings.ood_classes)
            kept[name] = rows.take(np.flatnonzero(~is_ood))
            if is_ood.any():
                aside.append(rows.take(np.flatnonzero(is_ood)))
    if settings.joined_labels:
        for name, rows in kept.items():
            marked = _among(rows, settings.positive)
            kept[name] = replace(rows, y=marked.astype(np.int64))
            others = listing(sorted(map(str, distinct(rows.labels[~marked])[0])))
            if len(rows) and not marked.any():
                warn(f"{rows.origin} has none of the positive labels ({listing(settings.positive)}), only {others}.")
            else:
                log.info(f"{rows.origin}: class 0 is {others or 'absent'}.")
    title = "-".join(["classes", *settings.ood_classes])
    return kept, {title: Rows.join(title, aside)} if aside else {}

"""The settings that change the labels of rows as they were read: `positive` and `ood_classes`."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from feduq.config.settings import DataSettings
from feduq.data.labels import distinct, positions
from feduq.data.rows import Rows
from feduq.errors import listing, warn
from feduq.progress import log

Sets = dict[str, Rows]


def relabelled(sets: Mapping[str, Rows], settings: DataSettings) -> tuple[Sets, Sets]:
    """The sets with `positive` applied and without the rows of `ood_classes`; and those rows, if there are any."""
    kept, aside = dict(sets), []
    if settings.ood_classes:
        for name, rows in sets.items():
            is_ood = positions(rows.labels, settings.ood_classes) >= 0
            kept[name] = rows.take(np.flatnonzero(~is_ood))
            if is_ood.any():
                aside.append(rows.take(np.flatnonzero(is_ood)))
    if settings.positive:
        for name, rows in kept.items():
            marked = positions(rows.labels, settings.positive) >= 0
            kept[name] = replace(rows, y=marked.astype(np.int64))
            others = listing(sorted(map(str, distinct(rows.labels[~marked])[0])))
            if len(rows) and not marked.any():
                warn(f"{rows.origin} has none of the positive labels ({listing(settings.positive)}), only {others}.")
            else:
                log.info(f"{rows.origin}: class 0 is {others or 'absent'}.")
    title = "-".join(["classes", *settings.ood_classes])
    return kept, {title: Rows.join(title, aside)} if aside else {}

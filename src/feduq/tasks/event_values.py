"""Holding all sites and all later files to one coding of the event, where `positive` names its values.

Every other value counts as censored, so a file with another coding would seem to have no events.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from feduq.data.labels import places
from feduq.data.rows import Rows, parts_of
from feduq.data.tables.column_names import category, digest, is_digest, key
from feduq.data.tables.table import Table
from feduq.errors import FeduqError, Refusal, listing
from feduq.tasks.task import Targets

_FEWEST_ROWS, _MOST_SHARE = 5, 0.1  # with values that training lacks, which may have been too rare there to be kept
_ADVICE = "Write the event in one way everywhere, or add the values that mean an event to positive."


def censored_values(targets: Targets) -> tuple[str, ...]:
    """Return the common values that mean censored, by name or by digest. Refuse a site that has another coding."""
    event, positive = targets.settings.event or "", targets.settings.positive
    if not positive:
        return ()
    named, unnamed = targets.words(event)
    _check_sites(event, named, positive)
    words = sorted({word for own in named.values() for word in own})
    return (*_others(words, positive), *sorted(unnamed - {digest(category(own)) for own in positive}))


def _check_sites(event: str, named: Mapping[str, Collection[str]], positive: Sequence[str]) -> None:
    censored = {site: set(_others(own, positive)) for site, own in named.items()}
    events = {site: set(own) - censored[site] for site, own in named.items()}
    for site in sorted(named, key=lambda site: (bool(events[site]), [*censored.values()].count(censored[site]))):
        others = [own for own in named if own != site and events[own]]
        usual, ending = (set[str]().union(*(part[own] for own in others)) for part in (censored, events))
        # With a word of its own for the event, which positive names, a site may have one for censoring too.
        differs = not events[site] or (events[site] & ending and not censored[site] & usual)
        if usual and differs and (strange := censored[site] - usual):
            raise FeduqError(
                f'At {site}, the event "{event}" has {listing(sorted(strange))}, which would count as censored. Other '
                f"sites have {listing(sorted(ending))} for an event, and {listing(sorted(usual))} for none. {_ADVICE}"
            )


def check_values(rows: Rows, censored: Collection[str], strict: bool) -> None:
    """Refuse labelled rows of a table whose event has other values than in training.

    Unless `strict`, only common values count, since a real site's refusal must not tell of a rare one.
    """
    tables = [own for own in parts_of(rows.x) if isinstance(own, Table)] if censored and rows.y is not None else []
    for table in tables:
        if key((settings := table.cells.settings).event or "") not in table.cells.columns:
            continue
        words, codes = (column := table.cells.column(settings.event or "")).words
        counts = np.bincount(codes[table.rows] + 1, minlength=len(words) + 1)[1:]
        ending = np.array(places(words, settings.positive), int) >= 0
        known = np.array([category(own) in censored or digest(category(own)) in censored for own in words], bool)
        strange = np.flatnonzero(~ending & ~known & (counts > 0))
        many = counts[strange].sum() >= max(_FEWEST_ROWS, _MOST_SHARE * len(table))
        if many or (strict and len(strange) and not counts[ending].any()):
            usual = listing(own for own in censored if not is_digest(own)) or "other values"
            advice = f"Training had {listing(settings.positive)} for an event, and {usual} for none. Write it so."
            shown = listing(sorted(str(words[at]) for at in strange))
            raise Refusal(
                f'{rows.origin}: the event "{column.name}" has {shown}, unlike in training. {advice}',
                f"Its event has other values than in training. {advice}",
            )


def _others(words: Collection[str], positive: Sequence[str]) -> list[str]:
    return [word for word, place in zip(words, places(words, positive), strict=True) if place < 0]

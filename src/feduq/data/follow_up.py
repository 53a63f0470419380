"""Reading the target of survival: a time, and whether it ended in an event.

A label is one number: the time of an event, or minus the time at which follow-up ended without one.
"""

import re
from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import numpy as np
import pandas as pd

from feduq.config.settings import DataSettings
from feduq.data.arrays import as_array, one_each
from feduq.data.labels import Label, distinct, loosely, places, truth_of
from feduq.data.rows import Array
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.data.tables.identifiers import spoken
from feduq.errors import Refusal, listing

EARLIEST = 1e-9  # stands for a time of 0, which has no sign
DEATH = re.compile(r"\b(dead|death|died|deceased|expired)\b")
_NO_EVENT = re.compile(
    r"\b(cens(or(ed|ing|ship)?)?|cnsr|(is)?(alive|censored)|living|surviv(e[ds]?|ors?|ing)|no ?event)\b"
    r"|\b(free|survival|survival status|active|retained|ongoing|running|working)$"
)
_AN_EVENT = re.compile(r"\b(?<!no )(event|death|dead|died|failure|failed)$")


def may_mean_censored(name: str) -> bool:
    """Whether a column's name suggests that its 1 stands for no event, as in CDISC's CNSR."""
    return bool(_NO_EVENT.search(spoken(name)) and not _AN_EVENT.search(spoken(name)))


def follow_up_of_table(cells: Cells, times: Array | None = None) -> Array:
    """Return the label of each row of a table, [N]. The `times` are those of the target, unless they are given."""
    event, rows = cells.column(cells.settings.event or ""), np.arange(len(cells))
    where: Callable[[int], str] = f"{cells.origin}: the time in row {{}}".format
    if times is None:
        target = cells.column(cells.settings.target or "")
        times, where = target.values("number", rows, "A time to an event is a number, such as of days."), target.cell
    if event.blank.any():
        problem = "Every row must say whether its time ended in an event. Fill it in, or remove the row."
        raise Refusal(
            f"{event.cell(int(event.blank.argmax()))} is missing. {problem}", f"An event is missing. {problem}"
        )
    words, codes = event.words
    return _signed(times, _events(np.array(words, object)[codes], cells.origin, cells.settings), where)


def follow_up_of_arrays(origin: str, y: Any, rows: int, settings: DataSettings, events: Any = None) -> Array:
    """Return the labels [N] for the times `y` and their `events`, or for a `y` that has both."""
    if events is None:
        y, events = _two_columns(origin, y, settings)
    times, events = (one_each(origin, name, own, rows) for name, own in (("the time", y), ("the event", events)))
    ended = _events(events, origin, settings)
    # A table's values are compared with those of the other sites and of training, which arrays have no column for.
    if settings.positive and not ended.any() and len(found := distinct(events)[0]) > 1:
        advice = f"none of which is positive ({listing(settings.positive)}). Write the event in one way everywhere."
        raise Refusal(
            f"{origin}: the event has {listing(sorted(map(str, found)))}, {advice}", f"Its event has values, {advice}"
        )
    return _signed(times, ended, f"{origin}: the time in row {{}}".format)


def _two_columns(origin: str, y: Any, settings: DataSettings) -> tuple[Any, Any]:
    """Return the times and the events. The events are the column of that name or of booleans, or else the second."""
    values = y if isinstance(y, pd.DataFrame) else as_array(origin, "y", y)
    frame = pd.DataFrame(values) if values.ndim <= 2 else pd.DataFrame()
    if frame.shape[1] != 2:
        problem = f'has no "{settings.event}". Survival needs it, or a y of two columns: the time and the event.'
        raise Refusal(f"{origin} {problem}", f"It {problem}")
    first = key(str(frame.columns[0])) == key(settings.event or "") or frame.dtypes.iloc[0].kind == "b"
    return frame.iloc[:, int(first)], frame.iloc[:, 1 - first]


def _events(values: Array, origin: str, settings: DataSettings) -> Array:
    """Return a mask of the values that stand for an event. Where that is not plain, `positive` must say it."""
    found, codes = distinct(values)
    if settings.positive:
        named = np.array(places(found, settings.positive), np.int64) >= 0
        if alike := _spelt_otherwise(found, named, np.bincount(codes, minlength=len(found))):
            advice = "Add it to positive if it means an event, and otherwise write it as other censored rows have it."
            problem = "is like a value of positive, but would count as censored."
            raise Refusal(
                f'{origin}: "{alike[0]}" in the event "{settings.event}" {problem} {advice}',
                f"A value of its event {problem} {advice}",
            )
        return np.asarray(named[codes])
    truths = [own if own in (0, 1) else truth_of(own) for own in found]
    if None in truths:
        many = "has more than two values" if len(found) > 2 else "does not plainly say yes or no"
        advice = "Name the values that mean an event with positive. All others then count as censored."
        advice += " If other files have 0 and 1, write this one so too."
        shown = listing(sorted(map(str, found)))
        raise Refusal(
            f'{origin}: the event "{settings.event}" {many}: {shown}. {advice}', f"Its event {many}. {advice}"
        )
    if may_mean_censored(settings.event or ""):
        raise Refusal(
            f'By its name, "{settings.event}" may mark the rows without an event. Say which value is the event: '
            "--positive 0, no or false if so, and otherwise --positive 1, yes or true."
        )
    return np.asarray(np.array(truths, bool)[codes])


def _spelt_otherwise(found: list[Label], named: Array, counts: Array) -> list[Label]:
    """Return the values that positive has not `named`, but that are another word for death or a slip of the pen."""
    ending = {loosely(own): count for own, is_named, count in zip(found, named, counts, strict=True) if is_named}

    def alike(word: str, count: int) -> bool:
        common = [own for own, rows in ending.items() if rows >= 10 * count and abs(len(own) - len(word)) <= 1]
        slip = word.isalpha() and len(word) > 3 and get_close_matches(word, common, 1, 0.75)
        return bool(slip or (DEATH.fullmatch(word) and any(map(DEATH.fullmatch, ending))))

    return [own for at, own in enumerate(found) if not named[at] and alike(loosely(own), counts[at])]


def _signed(times: Array, events: Array, where: Callable[[int], str]) -> Array:
    times = np.asarray(pd.to_numeric(times, errors="coerce") if times.dtype.kind not in "mM" else times.size * [np.nan])
    if (wrong := ~(times >= 0)).any():
        what = "negative" if times[row := int(wrong.argmax())] < 0 else "missing or no number"
        advice = "Every row needs a time of at least 0, to its event or to the end of its follow-up."
        raise Refusal(f"{where(row)} is {what}. {advice}", f"A time is {what}. {advice}")
    return np.asarray(np.where(events, 1, -1) * times.clip(min=EARLIEST))

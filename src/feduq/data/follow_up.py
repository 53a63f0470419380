"""Reading the target of survival: a time, and whether it ended in an event.

A label is one number: the time of an event, or minus the time at which follow-up ended without one.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from feduq.config.settings import DataSettings
from feduq.data.arrays import as_array, one_each
from feduq.data.labels import distinct, places, truth_of
from feduq.data.rows import Array
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.errors import Refusal, listing

EARLIEST = 1e-9  # stands for a time of 0, which has no sign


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
    return _signed(times, _events(events, origin, settings), f"{origin}: the time in row {{}}".format)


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
        return np.asarray(np.array(places(found, settings.positive), np.int64)[codes] >= 0)
    truths = [own if own in (0, 1) else truth_of(own) for own in found]
    if None in truths:
        many = "has more than two values" if len(found) > 2 else "does not plainly say yes or no"
        advice = "Name the values that mean an event with positive. All others then count as censored."
        shown = listing(sorted(map(str, found)))
        raise Refusal(
            f'{origin}: the event "{settings.event}" {many}: {shown}. {advice}', f"Its event {many}. {advice}"
        )
    return np.asarray(np.array(truths, bool)[codes])


def _signed(times: Array, events: Array, where: Callable[[int], str]) -> Array:
    times = np.asarray(pd.to_numeric(times, errors="coerce") if times.dtype.kind not in "mM" else times.size * [np.nan])
    if (wrong := ~(times >= 0)).any():
        what = "negative" if times[row := int(wrong.argmax())] < 0 else "missing or no number"
        advice = "Every row needs a time of at least 0, to its event or to the end of its follow-up."
        raise Refusal(f"{where(row)} is {what}. {advice}", f"A time is {what}. {advice}")
    return np.asarray(np.where(events, 1, -1) * times.clip(min=EARLIEST))

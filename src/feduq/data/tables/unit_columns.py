"""Recognising the columns that say which rows belong together, and the one that dates a row."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import key
from feduq.data.tables.identifiers import has_repeats, identifying, spoken
from feduq.errors import Refusal

_PEOPLE = (
    "patient|pat|pt|subject|subj|person|participant|volunteer|respondent|individual|user|customer|client|member"
    "|student|pupil|employee|speaker|player|driver|donor|child|household|family|animal"
)
_THINGS = "engine|unit|machine|device|vehicle|turbine|battery|asset|serial|specimen|recording|session|account"
_PLACES = r"hosp\w*|site|cent(er|re)|clinic|inst|store|shop|school|station|team|batch|plant|farm"
_NUMBER = "id|no|nr|nbr|num|number|code|key"
_NUMBERED = re.compile(rf"(^| )({_PEOPLE}|{_THINGS}) ?({_NUMBER})$|^(id )?(patient|subject)$|^(id|pid|mrn|usubjid)$")
_PERSON, _THING = re.compile(rf"^({_PEOPLE})$"), re.compile(rf"^({_THINGS})$")
_PLACE = re.compile(rf"^({_PLACES}) ?({_NUMBER})?$")
_CODE = re.compile(r"\b(type|kind|category|class|status|source|disposition|level|reason|state|country|region|code)\b")
_MEASURE = re.compile(
    r"\b(age|years?|months?|weeks?|days?|hours?|time|date|period|height|weight|count|price|income)\b"
    r"|\b(zip|post) ?(code)?$|\b(postal|plz)\b"
)
_OF_A_LIFE = re.compile(
    r"birth|\b(dob|born|bday|since|built|founded|hired?|joined|due)\b|geb(urt|oren|oorte|dat)|naissance|nacimiento"
    r"|nasci|expir|manufactur"
)
_OF_A_ROW = re.compile(r"^(date|day|month|week|time|date ?time|time ?stamp)$|visit|admi[st]|measur|observ|record")
_LONGEST = 12 * 365  # days between the deciles of a date whose name tells nothing; births lie further apart
_MOST_GAPS = 0.1  # of a column that dates the rows
_SPARSEST = 10  # numbers in the range of a numbering, for each that is used; a quantity has more
# The rank correlation of two dates that move on together. A short table shows less, and so a steady gap counts too.
_TOGETHER, _LOOSELY_TOGETHER, _STEADY_GAP = 0.8, 0.3, 180
ENOUGH_VALUES = 10


def numbers_a_unit(name: str) -> bool:
    """Whether the name says plainly that the column tells people or things apart, as patient_id does."""
    return bool(_NUMBERED.search(spoken(name)))


def may_be_group(name: str, identifier: bool, numeric: bool) -> bool:
    """Whether a column that repeats is a group if it has many values. A code or a place is none."""
    words = spoken(name)
    named = numbers_a_unit(name) or _PERSON.search(words) or (numeric and _THING.search(words))
    return bool(named or (identifier and not _CODE.search(words)))


def names_no_unit(name: str) -> bool:
    """Whether the name is that of a quantity, a code or a place, whose values new rows may well share."""
    return any(names.search(spoken(name)) for names in (_MEASURE, _CODE, _PLACE))


def time_order(name: str, moves: bool) -> tuple[bool, bool, str]:
    """Return a key that sorts the likeliest time first: by its name, and then by whether another date `moves` too."""
    return not _OF_A_ROW.search(spoken(name)), not moves, key(name)


@dataclass(frozen=True)
class MovingDates:
    """Finds those of a table's `dates` that move on with its time, as a discharge does with the admission."""

    dates: tuple[Column, ...]
    time: Column | None  # if the user named it

    def __call__(self, _: Column) -> set[Column]:
        """Return those dates, and with them the time."""
        times = [self.time] if self.time else [own for own in self.dates if own.remembered(unit_values)]
        moving = {time: {own for own in self.dates if own is not time and _together(own, time)} for time in times}
        time = min(times, key=lambda own: time_order(own.name, bool(moving[own])), default=None)
        return {time, *moving[time]} if time and moving[time] else set()


def as_numbers(column: Column) -> np.typing.NDArray[np.float64]:
    """Return the cells as numbers, with NaN for a gap. Words are numbered as they first appear."""
    if column.mostly("number"):
        return np.where(column.blank, np.nan, column.parsed("number").readings[0])
    if not column.mostly("date"):
        return np.where(column.blank, np.nan, column.words[1])
    try:
        return column.values("date", np.arange(len(column.raw)), "")
    except Refusal:  # it is raised again, with advice, if the column is read
        return np.full(len(column.raw), np.nan)


def rough_count(count: int) -> int:
    """Round a number of values down, so that it does not tell whether one more person is there."""
    return count if count < ENOUGH_VALUES else ENOUGH_VALUES * 2 ** int(np.log2(count / ENOUGH_VALUES))


def unit_values(column: Column) -> int:
    """Return roughly how many values the column has, if it may name a group or dates the rows. Otherwise return 0."""
    if column.mostly("date"):
        count = len(np.unique(_days(column))) if _dates_rows(column) else 0
    else:
        count = len(column.words[0]) if _names_units(column) else 0
    return rough_count(count)


def _names_units(column: Column) -> bool:
    words = spoken(column.name)
    if numbers_a_unit(column.name) or column.remembered(identifying) == "an identifier":
        return has_repeats(column)
    if not any(names.search(words) for names in (_PERSON, _THING, _PLACE)) or not has_repeats(column):
        return False
    if not column.mostly("number"):
        return True
    values = np.unique(column.parsed("number").readings[0][column.fits("number")])
    numbering = not _THING.search(words) or np.ptp(values) < _SPARSEST * len(values)
    return bool((values == values.round()).all() and numbering)


def _dates_rows(column: Column) -> bool:
    """Whether the dates say when each row arose. A date of birth does not, nor one that many rows lack."""
    days, words = _days(column), spoken(column.name)
    if _OF_A_LIFE.search(words) or len(days) < (1 - _MOST_GAPS) * len(column.raw):
        return False
    if 2 * np.unique(days, return_counts=True)[1].max() > len(days):  # most rows were entered at once
        return False
    return bool(_OF_A_ROW.search(words) or np.ptp(np.quantile(days, [0.1, 0.9])) <= _LONGEST)


def _together(first: Column, second: Column) -> bool:
    both = pd.DataFrame({"first": as_numbers(first), "second": as_numbers(second)}).dropna()
    steady = np.ptp((both["first"] - both["second"]).quantile([0.1, 0.9]).to_numpy()) <= _STEADY_GAP
    correlation = both.corr("spearman", min_periods=ENOUGH_VALUES).to_numpy()[0, 1]
    return bool(correlation >= (_LOOSELY_TOGETHER if steady else _TOGETHER))


def _days(column: Column) -> np.typing.NDArray[np.float64]:
    return column.parsed("date").readings[0][column.fits("date")]

"""Recognising the columns that say which rows belong together, and the one that dates a row."""

import re

import numpy as np

from feduq.data.tables.cells import Column
from feduq.data.tables.identifiers import has_repeats, identifying, spoken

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
_OF_A_LIFE = re.compile(
    r"birth|\b(dob|born|bday|since|built|founded|hired?|joined|due)\b|geb(urt|oren|oorte|dat)|naissance|nacimiento"
    r"|nasci|expir|manufactur"
)
_OF_A_ROW = re.compile(r"^(date|day|month|week|time|date ?time|time ?stamp)$|visit|admi[st]|measur|observ|record")
_LONGEST = 12 * 365  # days between the deciles of a date whose name tells nothing; births lie further apart
_MOST_GAPS = 0.1  # of a column that dates the rows
_SPARSEST = 10  # numbers in the range of a numbering, for each that is used; a quantity has more
ENOUGH_VALUES = 10


def numbers_a_unit(name: str) -> bool:
    """Whether the name says plainly that the column tells people or things apart, as patient_id does."""
    return bool(_NUMBERED.search(spoken(name)))


def may_be_group(name: str, identifier: bool, numeric: bool) -> bool:
    """Whether a column that repeats is a group if it has many values. A code or a place is none."""
    words = spoken(name)
    named = numbers_a_unit(name) or _PERSON.search(words) or (numeric and _THING.search(words))
    return bool(named or (identifier and not _CODE.search(words)))


def unit_values(column: Column) -> int:
    """Return roughly how many values the column has, if it may name a group or dates the rows. Otherwise return 0.

    The number is rounded down, so that it does not tell whether one more person is there.
    """
    if column.mostly("date"):
        count = len(np.unique(_days(column))) if _dates_rows(column) else 0
    else:
        count = len(column.words[0]) if _names_units(column) else 0
    return count if count < ENOUGH_VALUES else ENOUGH_VALUES * 2 ** int(np.log2(count / ENOUGH_VALUES))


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


def _days(column: Column) -> np.typing.NDArray[np.float64]:
    return column.parsed("date").readings[0][column.fits("date")]

"""Telling a column that counts years, days or doses from one that only numbers the rows."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy

from feduq.data.tables.cells import Column
from feduq.data.tables.identifiers import spoken
from feduq.data.tables.unit_columns import as_numbers

_LAST_VALUES = {"hour": 24, "weekday": 7, "day": 31, "week": 53, "month": 12, "quarter": 4, "season": 4}
_TIMES = (
    f"({'|'.join(_LAST_VALUES)}|year|yr|wk|minute|second|period|cycle|step|tick|epoch)s?"
    "|t|time|time ?st(ep|amp)|date|doy|elapsed|trend"
    "|jahr|monat|woche|tag|ann[ée]e|mois|jour|a[ñn]o|anno|d[ií]a|jaar|dag"
)
_AMOUNTS = (
    "age|dose|dosage|temp|temperature|size|length|height|width|depth|weight|mass|volume|area|distance|altitude|speed"
    "|pressure|price|cost|amount|quantity|concentration|percent|score|level|load|angle|wavelength|frequency|duration"
)
_TIME, _AMOUNT = re.compile(rf"\b({_TIMES})\b"), re.compile(rf"\b({_AMOUNTS})\b")
_STRETCHES, _CHANCE = 8, 1e-3


def names_an_amount(name: str) -> bool:
    """Whether the name is that of an amount. A word of time in it is then its unit, as in age_yr."""
    return bool(_AMOUNT.search(spoken(name)))


def counts_time(name: str) -> bool:
    """Whether the name is that of a time, such as a year or a day."""
    return bool(_TIME.search(spoken(name))) and not names_an_amount(name)


def calendar_ends(name: str) -> list[int]:
    """Return the last value of each part of the calendar that the name has, such as 12 for a month but not months."""
    words = re.sub(r"\bper \w+", "", spoken(name)).split() if counts_time(name) else ()
    return [_LAST_VALUES[word] for word in words if word in _LAST_VALUES]


def counts_something(name: str) -> bool:
    """Whether the name is that of a time or an amount. Any other run of numbers may only tell how a file was sorted."""
    return counts_time(name) or names_an_amount(name)


@dataclass(frozen=True)
class TargetFollows:
    """Judges a run of numbers by the target's ranks, for a trend and for any difference between its stretches."""

    target: Column | None  # or else the labels were given beside the table

    def __call__(self, column: Column) -> bool:
        """Whether the target changes along the column by more than chance, by Spearman or by Kruskal and Wallis."""
        y = as_numbers(self.target) if self.target else column.cells.given_labels
        if y is None:
            return False
        y = y if y.dtype.kind in "iuf" else pd.factorize(y)[0]
        ranks = pd.DataFrame({"x": as_numbers(column), "y": y}).dropna().rank()
        if ranks["y"].nunique() < 2:
            return False
        means = ranks["y"].groupby(np.ceil(ranks["x"] * _STRETCHES / len(ranks))).transform("mean")
        explained = np.array([ranks["x"].corr(ranks["y"]) ** 2, means.var() / ranks["y"].var()])
        return bool(scipy.stats.chi2.sf((len(ranks) - 1) * explained, [1, _STRETCHES - 1]).min() < _CHANCE)

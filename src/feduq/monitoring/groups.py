"""Dividing new rows into groups by a column, or into periods by a date, and keeping each group's sums."""

import re
from collections.abc import Hashable, Sequence

import numpy as np

from feduq.calibration.subgroups import Subgrouping
from feduq.data.rows import Array, Index
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import category
from feduq.errors import FeduqError
from feduq.federation.queries import add

MOST_GROUPS = 500
_PERIODS = (("day", 10, 31), ("month", 7, 120), ("year", 4, MOST_GROUPS))  # the letters of its name, and the most
_MONTH_AND_YEAR = re.compile(r"\s*[A-Za-z]+\.?[-, ]*\d{4}\s*")

Sums = dict[Hashable, Array]


class Groups:
    """The sums of each group so far, by its name. The rows with an empty cell are the group None.

    Dates are grouped by day. Days become months once they are too many, and months years, so memory stays bounded.
    """

    def __init__(self, dates: bool = False, cuts: tuple[float, ...] = (), missing: Sequence[str] = ()) -> None:
        """With `dates` the column is known to hold them, and with `cuts` numbers. Else its first filled cells tell.

        `missing` is the setting that the rows are read with.
        """
        self._dates: bool | None = False if cuts else dates or None
        self._cuts, self._ranges, self._missing = cuts, Subgrouping("", cuts).names[:-1] if cuts else [], missing
        self._period = 0
        self._spelling: dict[str, str] = {}
        self._sums: dict[str | None, Sums] = {}

    @property
    def period(self) -> str | None:
        """The length of a period, or None if the groups are no dates."""
        return _PERIODS[self._period][0] if self._dates else None

    def assign(self, column: Column, rows: Index) -> tuple[list[str | None], Index]:
        """Return the names of the groups among these rows of the column, and each row's index among them."""
        if self._dates is None and not column.void.all():
            self._dates = column.mostly("date")
        names: list[str | None]
        if self._cuts:
            values = column.values("number", rows, self._advice(column, ~column.fits("number")))
            codes = np.where(np.isnan(values), len(self._ranges), np.searchsorted(self._cuts, values, "right"))
            found, codes = np.unique(codes, return_inverse=True)
            names = [[*self._ranges, None][at] for at in found]
        elif self._dates:
            written = column.fits("date")
            days = column.values("date", rows, self._advice(column, ~written & ~column.fits("number")))
            if not any(self._sums) and _MONTH_AND_YEAR.fullmatch(str(column.raw[int(written.argmax())])):
                self._period = 1
            found, codes = np.unique(np.floor(days + 1e-9), return_inverse=True)
            names = [None if np.isnan(day) else str(np.datetime64(int(day), "D")) for day in found]
            self._lengthen({*self._sums, *names})
            names = [name and name[: _PERIODS[self._period][1]] for name in names]
        else:
            words, all_codes = column.words
            found, codes = np.unique(all_codes[rows], return_inverse=True)
            names = [None if at < 0 else self._spelling.setdefault(category(words[at]), str(words[at])) for at in found]
        if len({*self._sums, *names}) > MOST_GROUPS:
            raise FeduqError(
                f'"{column.name}" has more than {MOST_GROUPS} values, which are too many to monitor by. '
                "Name a date, or a column with fewer values."
            )
        places = {name: at for at, name in enumerate(dict.fromkeys(names))}
        return list(places), np.array([places[name] for name in names], np.int64)[codes]

    def add(self, name: str | None, sums: Sums) -> None:
        """Add the sums of some more of a group's rows."""
        self._sums[name] = add(self._sums.get(name, {}), sums)

    def in_order(self) -> list[tuple[str | None, Sums]]:
        """Return the groups by name, with numbers in their natural order and the empty cells last."""

        def place(name: str | None) -> tuple[bool, list[str]]:
            if name in self._ranges:
                return False, [f"{self._ranges.index(name):020}"]
            parts = re.split(r"([0-9]+)", (name or "").casefold())
            return name is None, [part.zfill(20) if at % 2 else part for at, part in enumerate(parts)]

        return sorted(self._sums.items(), key=lambda item: place(item[0]))

    def _advice(self, column: Column, unread: Array) -> str:
        """Say what to do about the first filled cell among the `unread` ones, a mask [rows]."""
        stray = unread & ~column.void
        word = str(column.raw[int(stray.argmax())]).strip()[:60] if stray.any() else "WORD"
        marks = ",".join([*self._missing, f"{column.name}:{word}"])  # the flag replaces the model's own marks
        return f'Correct it, pass --missing "{marks}" if it means missing, or group by another column.'

    def _lengthen(self, names: set[str | None]) -> None:
        """Take the shortest period of which these dates fill few enough, and join the sums so far accordingly."""
        for _, letters, most in _PERIODS[self._period : -1]:
            if len({name[:letters] for name in names if name}) <= most:
                break
            self._period += 1
        earlier, self._sums = self._sums, {}
        for name, sums in earlier.items():
            self.add(name and name[: _PERIODS[self._period][1]], sums)

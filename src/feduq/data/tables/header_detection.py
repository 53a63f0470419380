"""Finding the header among a file's lines, and turning the lines below it into chunks of `Cells`.

Titles above the header, empty rows, and notes or totals below the data are left out.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from feduq.config.settings import DataSettings
from feduq.data.limits import check_limit
from feduq.data.tables.cells import Cells, check_one_target, no_column
from feduq.data.tables.column_names import key, tidy
from feduq.errors import FeduqError, Refusal, listing, warn

Line = tuple[int, list[str]]  # its number in the file, and its cells

HEAD = 100  # lines in which the header is looked for
_CHUNK = 2**19  # cells at a time
_TAIL = 10  # lines in which notes are looked for
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average)\s*:?", re.I)
_NUMERIC = re.compile(r"[-+.,\d]+")


@dataclass(frozen=True)
class Header:
    """A table's column names, and where its data starts."""

    names: list[str]
    last_line: int  # the number of the last line above the data
    fit: tuple[int, int]  # the wanted names in it, and its width: the higher, the more surely this is the header
    # True if no choice of wanted names can have made a row of data the header, or the true header a row of data.
    plain: bool = False


def find_header(head: Sequence[Line], wanted: Sequence[str], settings: DataSettings) -> Header | None:
    """Return the header among a file's first lines, or None if there is none.

    It is the line with most of the `wanted` names. If no line has them, the names that the user gave in
    `settings.columns` are used, provided that their number fits the lines.
    """
    keys, best = {key(name) for name in (*wanted, *settings.columns)}, None
    for number, cells in head:
        fit = len(keys & {key(cell) for cell in cells}), _width(cells)
        # A cell of the data may hold a column's name too.
        if fit[0] > len(settings.columns) // 2 and (best is None or (fit > best.fit and not _is_data(cells))):
            plain = not _is_data(cells) and all(_is_title(above) for at, above in head if at < number)
            best = Header(cells[: _width(cells)], number, fit, plain)
    if best:
        # R leaves the column of row numbers out of the header.
        below = [cells for number, cells in head if number > best.last_line][:3]
        if below and all(_width(c) == len(best.names) + 1 and c[0] == str(n) for n, c in enumerate(below, 1)):
            best = replace(best, names=["row id", *best.names])
    if best or not settings.columns:
        return best
    features = [name for name in settings.columns if key(name) != key(settings.target or "")]
    for names in (list(settings.columns), features):
        full = [number for number, cells in head if _width(cells) == len(names)]
        if full and max(_width(cells) for _, cells in head) == len(names):
            titles = [number for number, cells in head if number < full[0] and _width(cells) == 1]
            plain = all(_is_data(cells) for number, cells in head if number == full[0])
            return Header(names, max(titles, default=0), (0, len(names)), plain)
    return None


def no_header(origin: str, head: Sequence[Line], wanted: Sequence[str], settings: DataSettings) -> FeduqError:
    """Return the error that explains why no header was found.

    `head` holds the file's first lines, split by the separator that gives the most cells.
    """
    widest = max((cells[: _width(cells)] for _, cells in head), key=len, default=[])
    names = [tidy(cell) for cell in widest]
    if not names:
        return FeduqError(f"{origin} is empty.")
    if settings.columns:
        problem = f"columns names {len(settings.columns)} columns, but {{}} has {len(names)}."
        return Refusal(problem.format(origin), problem.format("its table"))
    if _is_data(names):
        problem = f"seems to have no header. Name its {len(names)} columns with --columns a,b,c."
        return Refusal(f"{origin} {problem}", f"Its table {problem}")
    if not wanted:
        question = "Say which column of {} to predict, with --target."
        return Refusal(f"{question.format(origin)} It has: {listing(names, 20)}.", question.format("its table"))
    check_one_target(settings.target, names)
    return no_column(origin, wanted[0], names)


def read_chunks(
    origin: str, lines: Iterable[Line], header: Header, settings: DataSettings, separator: str | None
) -> Iterator[Cells]:
    """Yield the rows below the header in chunks of bounded size. There is always at least one, which may be empty.

    `separator` is None for a workbook.
    """
    width = len(header.names)
    check_limit("columns", width, origin)
    numbers: list[int] = []
    rows: list[list[str]] = []

    def chunk() -> Cells:
        flat, starts = pa.array(list(chain.from_iterable(rows)), pa.large_string()), np.arange(len(rows)) * width
        columns = ((_named(name, at), flat.take(starts + at)) for at, name in enumerate(header.names))
        cells = Cells(origin, columns, np.array(numbers, np.int64), settings, separator)
        cells.plain_header = header.plain
        return cells

    for number, cells in _without_notes(origin, _data(lines, header), width):
        if len(cells) != width:
            # A workbook leaves out the empty cells at a row's end. In text they show that the row is whole.
            if _width(cells) > width or (len(cells) < width and separator):
                raise FeduqError(
                    f"{origin}, row {number} has {max(_width(cells), min(len(cells), width))} cells, but the "
                    f"header has {width}. The row is cut short, or a cell holds the separator without quotes around it."
                )
            cells = (cells + [""] * width)[:width]
        if len(rows) * width >= _CHUNK:
            yield chunk()
            numbers, rows = [], []
        numbers.append(number)
        rows.append(cells)
    yield chunk()


def _is_data(cells: list[str]) -> bool:
    """Whether more than half of a line's cells look like numbers."""
    return 2 * sum(bool(_NUMERIC.fullmatch(cell.strip())) for cell in cells) > _width(cells)


def _is_title(cells: list[str]) -> bool:
    """Whether a line is at most one cell, which no other separator would split."""
    return _width(cells) <= 1 and not re.search(r"[,;\t|]", "".join(cells))


def _named(name: str, place: int) -> str:
    """Give an unnamed column the name that pandas gives it, so that a file and its DataFrame have the same columns."""
    return name if key(name) else f"Unnamed: {place}"


def _width(cells: list[str]) -> int:
    """Count a line's cells up to the last one that is not empty."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)


def _data(lines: Iterable[Line], header: Header) -> Iterator[Line]:
    """Yield the lines below the header, without empty ones and without repeats of the header.

    Files that were joined end to end repeat their header.
    """
    names = header.names
    for number, cells in lines:
        if number > header.last_line and _width(cells) and not (cells[0] == names[0] and cells[: len(names)] == names):
            yield number, cells


def _without_notes(origin: str, lines: Iterable[Line], width: int) -> Iterator[Line]:
    """Yield the lines without those at the end that look like a note or a total, and warn of each of those."""
    tail: deque[Line] = deque()
    ordinary: set[str] = set()  # "average" can be a category
    for line in lines:
        tail.append(line)
        if len(tail) > _TAIL:
            if _TOTAL.fullmatch(word := _first(tail[0][1])):
                ordinary.add(word)
            yield tail.popleft()
    while len(tail) > 1:
        number, cells = tail[-1]
        word = _first(cells)
        total = _TOTAL.fullmatch(word) and word not in ordinary and sum(_first(c) == word for _, c in tail) == 1
        if not total and not (width > 2 and _width(cells) == 1 and " " in word):
            break
        warn(f'{origin}, row {number} is left out, since it looks like a note or a total: "{word:.40}".')
        tail.pop()
    yield from tail


def _first(cells: list[str]) -> str:
    return next(cell.strip() for cell in cells if cell.strip())

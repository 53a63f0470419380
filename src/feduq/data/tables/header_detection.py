"""Finding the header among a file's first lines, below any titles."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from feduq.config.settings import DataSettings
from feduq.data.tables.cells import check_one_target, is_private, no_column
from feduq.data.tables.column_names import key, tidy
from feduq.errors import FeduqError, Refusal, listing

Line = tuple[int, list[str]]  # its number in the file, and its cells

HEAD = 100  # lines in which the header is looked for
_NUMERIC = re.compile(r"[-+.,\d]+")


@dataclass(frozen=True)
class Header:
    """A table's column names, and where its data starts."""

    names: list[str]
    last_line: int  # the number of the last line above the data
    fit: tuple[int, int]  # the wanted names in it, and its width: the higher, the more surely this is the header
    # True if no choice of wanted names can have made a row of data the header, or the true header a row of data.
    plain: bool = False


class NothingWanted(Refusal):
    """Raised if there is no name by which to find the header."""

    names: Sequence[str] = ()  # of the widest line, if it is plainly no row: it has no number, and other lines do


def find_header(head: Sequence[Line], wanted: Sequence[str], settings: DataSettings) -> Header | None:
    """Return the header among a file's first lines, or None if there is none.

    It is the line with most of the `wanted` names. If no line has them, the names that the user gave in
    `settings.columns` are used, provided that their number fits the lines. With epsilon no row may take the header's
    place or pass for a title. So the first line of several cells with those names counts, and `columns` skips no line.
    """
    keys, best = {key(name) for name in (*wanted, *settings.columns)}, None
    for number, cells in head:
        fit = len(keys & {key(cell) for cell in cells}), filled_width(cells)
        # A cell of the data may hold a column's name too.
        if fit[0] > len(settings.columns) // 2 and (best is None or (fit > best.fit and not _is_data(cells))):
            plain = not _is_data(cells) and all(_is_title(above) for at, above in head if at < number)
            best = Header(cells[: filled_width(cells)], number, fit, plain)
            if is_private(settings) and len(best.names) > 1:
                break
    if best:
        below = [cells for number, cells in head if number > best.last_line and filled_width(cells)]
        if below and _has_row_names(below, len(best.names), is_private(settings)):
            best = replace(best, names=["row id", *best.names])
    if best or not settings.columns:
        return best
    features = [name for name in settings.columns if key(name) != key(settings.target or "")]
    for names in (list(settings.columns), features):
        full = [number for number, cells in head if filled_width(cells) == len(names)]
        if full and max(filled_width(cells) for _, cells in head) == len(names):
            titles = [number for number, cells in head if number < full[0] and filled_width(cells) == 1]
            plain = all(_is_data(cells) for number, cells in head if number == full[0])
            return Header(names, 0 if is_private(settings) else max(titles, default=0), (0, len(names)), plain)
    return None


def no_header(origin: str, head: Sequence[Line], wanted: Sequence[str], settings: DataSettings) -> FeduqError:
    """Return the error that explains why no header was found.

    `head` holds the file's first lines, split by the separator that gives the most cells.
    """
    widest = max((cells[: filled_width(cells)] for _, cells in head), key=len, default=[])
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
        error = NothingWanted(f"{question.format(origin)} It has: {listing(names, 20)}.", question.format("its table"))
        numbers = [number for number, cells in head if any(_NUMERIC.fullmatch(cell.strip()) for cell in cells[1:])]
        error.names = names if numbers and not any(map(_NUMERIC.fullmatch, names)) else []
        return error
    check_one_target(settings.target, names)
    return no_column(origin, wanted[0], names)


def _has_row_names(rows: list[list[str]], names: int, private: bool) -> bool:
    """Whether the rows begin with a cell that the header leaves out, as R writes them: all have one, and each its own.

    Under a single name, a decimal comma or a space looks the same, so only rows that count from 1 have names.
    """
    whole = [filled_width(cells) == names + 1 for cells in rows]
    if all(whole[:3]) and all(cells[0] == str(number) for number, cells in enumerate(rows[:3], 1)):
        return True
    firsts = [cells[0].strip() for cells in rows]
    # R numbers a repeated row 7.1, but a column of fractions is data.
    named = all(firsts) and len(set(firsts)) == len(rows) and 2 * sum(map(_is_fraction, firsts)) <= len(rows)
    wider = all(whole) if private else all(len(cells) > names for cells in rows) and 2 * sum(whole) > len(rows)
    return names > 1 and len(rows) > 1 and named and wider


def _is_fraction(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell)) and not cell.isdecimal()


def _is_data(cells: list[str]) -> bool:
    """Whether more than half of a line's cells look like numbers."""
    return 2 * sum(bool(_NUMERIC.fullmatch(cell.strip())) for cell in cells) > filled_width(cells)


def _is_title(cells: list[str]) -> bool:
    """Whether a line is at most one cell, which no other separator would split."""
    return filled_width(cells) <= 1 and not re.search(r"[,;\t|]", "".join(cells))


def filled_width(cells: list[str]) -> int:
    """Count a line's cells up to the last one that is not empty."""
    return next((len(cells) - back for back, cell in enumerate(reversed(cells)) if cell.strip()), 0)

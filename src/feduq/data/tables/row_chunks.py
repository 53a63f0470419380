"""Turning the lines below a header into chunks of `Cells`.

Empty rows, further rows and repeats of the header, and notes or totals below the data are left out.
"""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feduq.config.settings import DataSettings
from feduq.data.limits import check_limit
from feduq.data.rows import Index
from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.column_names import key
from feduq.data.tables.header_detection import Header, Line, filled_width
from feduq.data.tables.second_headers import second_header_rows
from feduq.errors import FeduqError, warn

_CHUNK = 2**19  # cells at a time
_TAIL = 10  # lines in which notes are looked for
_TOTAL = re.compile(r"(grand )?(totals?|sum|mean|average)\s*:?", re.I)


class Block(NamedTuple):
    """Rows that are already split into columns of text, as many as the header has."""

    numbers: Index  # each row's in the file
    columns: list[pa.Array]

    def cut(self, rows: slice) -> "Block":
        """Return a stretch of the rows."""
        return Block(self.numbers[rows], [column[rows] for column in self.columns])

    def lines(self) -> Iterator[Line]:
        """Yield the rows one by one."""
        cells = zip(*(column.to_pylist() for column in self.columns), strict=True)
        return zip(self.numbers.tolist(), map(list, cells), strict=True)


def read_chunks(
    origin: str, lines: Iterable[Line | Block], header: Header, settings: DataSettings, separator: str | None
) -> Iterator[Cells]:
    """Yield the rows below the header in chunks of bounded size. There is always at least one, which may be empty.

    `separator` is None for a workbook.
    """
    width = len(header.names)
    check_limit("columns", width, origin)
    names, size = [_named(name, at) for at, name in enumerate(header.names)], -(-_CHUNK // width)

    def chunk(block: Block, begins: bool) -> Cells:
        cells = Cells(origin, zip(names, block.columns, strict=True), block.numbers, settings, separator)
        cells.plain_header = header.plain
        if begins and (above := second_header_rows(cells)):
            return chunk(block.cut(slice(above, None)), False)
        return cells

    waiting, begins = list[Block](), True
    rows = _without_notes(origin, _data(lines, header), width, is_private(settings))
    for block in _as_blocks(origin, rows, width, size, separator):
        while len(block.numbers) > (room := size - sum(len(own.numbers) for own in waiting)):
            yield chunk(_joined([*waiting, block.cut(slice(room))]), begins)
            waiting, block, begins = [], block.cut(slice(room, None)), False
        waiting.append(block)
    yield chunk(_joined(waiting), begins)


def _joined(blocks: list[Block]) -> Block:
    columns = zip(*(block.columns for block in blocks), strict=True)
    return Block(np.concatenate([block.numbers for block in blocks]), list(map(pa.concat_arrays, columns)))


def _as_blocks(
    origin: str, lines: Iterable[Line | Block], width: int, size: int, separator: str | None
) -> Iterator[Block]:
    """Yield at least one block. Single lines are checked against the header's width, and gathered `size` at a time."""
    rows: list[Line] = []

    def gathered() -> Block:
        flat = pa.array(list(chain.from_iterable(cells for _, cells in rows)), pa.large_string())
        numbers, starts = np.array([number for number, _ in rows], np.int64), np.arange(len(rows)) * width
        rows.clear()
        return Block(numbers, [flat.take(starts + at) for at in range(width)])

    for line in lines:
        if isinstance(line, Block):
            yield from (gathered(), line)
            continue
        number, cells = line
        if len(cells) != width:
            # A workbook leaves out the empty cells at a row's end. In text they show that the row is whole.
            if filled_width(cells) > width or (len(cells) < width and separator):
                raise FeduqError(
                    f"{origin}, row {number} has {max(filled_width(cells), min(len(cells), width))} cells, but the "
                    f"header has {width}. The row is cut short, or a cell holds the separator without quotes around it."
                )
            cells = (cells + [""] * width)[:width]
        rows.append((number, cells))
        if len(rows) == size:
            yield gathered()
    yield gathered()


def _named(name: str, place: int) -> str:
    """Give an unnamed column the name that pandas gives it, so that a file and its DataFrame have the same columns."""
    return name if key(name) else f"Unnamed: {place}"


def _data(lines: Iterable[Line | Block], header: Header) -> Iterator[Line | Block]:
    """Yield the lines below the header, without empty ones and without repeats of the header.

    Files that were joined end to end repeat their header. A block's last rows come as lines, since they may be notes.
    """
    names = header.names
    for line in lines:
        if not isinstance(line, Block):
            number, cells = line
            repeat = cells[:1] == names[:1] and cells[: len(names)] == names
            if number > header.last_line and filled_width(cells) and not repeat:
                yield line
        elif len(line.numbers) <= _TAIL or _holds(_firsts(line), "") or _holds(line.columns[0], names[0]):
            yield from _data(line.lines(), header)
        else:
            yield line.cut(slice(-_TAIL))
            yield from line.cut(slice(-_TAIL, None)).lines()


def _without_notes(origin: str, lines: Iterable[Line | Block], width: int, private: bool) -> Iterator[Line | Block]:
    """Yield the lines without those at the end that look like a note or a total, and warn of each of those.

    A `private` job refuses such a line, since one more row below it would make it a row.
    """
    tail: deque[Line] = deque()
    ordinary: set[str] = set()  # "average" can be a category
    for line in lines:
        if not isinstance(line, Block):
            tail.append(line)
        while len(tail) > (0 if isinstance(line, Block) else _TAIL):
            if _TOTAL.fullmatch(word := _first(tail[0][1])):
                ordinary.add(word)
            yield tail.popleft()
        if isinstance(line, Block):
            words = _firsts(line)
            alike = words.filter(pc.match_substring_regex(words, f"(?i)^{_TOTAL.pattern}")).unique()
            ordinary.update(filter(_TOTAL.fullmatch, alike.to_pylist()))
            yield line
    while len(tail) > 1:
        number, cells = tail[-1]
        word = _first(cells)
        total = _TOTAL.fullmatch(word) and word not in ordinary and sum(_first(c) == word for _, c in tail) == 1
        if not total and not (width > 2 and filled_width(cells) == 1 and " " in word):
            break
        if private:
            raise FeduqError(
                f'{origin}, row {number} looks like a note or a total: "{word:.40}". With epsilon, feduq does not '
                "guess. Delete it, or move it up if it is a row."
            )
        warn(f'{origin}, row {number} is left out, since it looks like a note or a total: "{word:.40}".')
        tail.pop()
    yield from tail


def _first(cells: list[str]) -> str:
    return next(cell.strip() for cell in cells if cell.strip())


def _firsts(block: Block) -> pa.Array:
    """Return each row's first cell that is not empty, without its padding, or "" for an empty row."""
    words = pc.utf8_trim_whitespace(block.columns[0])
    for column in block.columns[1:]:
        if not _holds(words, ""):
            break
        words = pc.if_else(pc.equal(words, ""), pc.utf8_trim_whitespace(column), words)
    return words


def _holds(cells: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.equal(cells, text)).as_py())

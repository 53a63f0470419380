"""Reading delimited text files such as CSV and TSV, gzipped or not."""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from charset_normalizer import from_bytes

from feduq.config.settings import DataSettings
from feduq.data.limits import check_limit
from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.column_names import key
from feduq.data.tables.csv_blocks import split_block
from feduq.data.tables.header_detection import HEAD, Header, Line, find_header, no_header
from feduq.data.tables.row_chunks import Block, read_chunks
from feduq.errors import FeduqError, cause

_SEPARATORS = ",;\t| "
_LONGEST_CELL = 2**24  # characters
_BLOCK = 2**21  # characters that are split at a time
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]  # the first that fits counts: almost anything fits the last


def read_delimited(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield a text file's rows in chunks. The encoding, the separator and the header are detected."""
    try:
        matches = from_bytes(_survey(path), cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
        match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if match is None or "\0" in str(match):
            raise FeduqError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV in UTF-8.")
        if re.search(r"^@relation\s.*^@attribute\s", str(match), re.I | re.M | re.S):
            raise FeduqError(
                f"{path} is an ARFF file, which feduq does not read. Save it as CSV: keep the lines after @data, and "
                "put the attributes' names above them."
            )
        if is_private(settings) and match.encoding == "cp1252":
            _check_one_encoding(path)
        csv.field_size_limit(max(_LONGEST_CELL, csv.field_size_limit()))
        heads = {separator: _head(path, match.encoding, separator) for separator in _SEPARATORS}
        found = {mark: header for mark, head in heads.items() if (header := find_header(head, wanted, settings))}
        candidates = dict(found)
        if " " in found and _splits_only_words(heads[" "], found):
            del found[" "]
        if not found:
            mark = max(_SEPARATORS[:-1], key=lambda mark: sum(len(cells) for _, cells in heads[mark][:1] + heads[mark]))
            raise no_header(str(path), heads[mark], wanted, settings)
        separator = max(found, key=lambda mark: found[mark].fit)
        header = found[separator]
        if is_private(settings):
            _check_one_separator(path, separator, candidates, heads[" "])
        places = {key(name): at for at, name in enumerate(header.names)}
        text = places.get(key(settings.text)) if settings.text else None
        with _open_text(path, match.encoding) as file:
            yield from read_chunks(str(path), _body(path, file, separator, header, text), header, settings, separator)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise FeduqError(f"Cannot read {path} ({cause(error)}).") from error


def _splits_only_words(head: list[Line], found: dict[str, Header]) -> bool:
    """Whether the header that spaces give is a title or a sentence of text, so that another separator is right.

    `head` holds the first lines as spaces split them, and `found` the header under each separator that has one.
    """
    spaced, others = found[" "], [header for mark, header in found.items() if mark != " "]
    widths = {sum(map(bool, cells)) for number, cells in head if number > spaced.last_line and any(cells)}
    # Right below a lone header "town", a cell such as "Town 7" holds that name too.
    return any(
        widths != {len(spaced.names)} or len(header.names) > 1 or header.last_line + 1 == spaced.last_line
        for header in others
    )


def _check_one_encoding(path: Path) -> None:
    """Refuse a file in Windows-1252 with a line in UTF-8, which only other lines keep from being read as that."""
    with _open_text(path, "latin_1") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii() and (raw := line.encode("latin_1")).decode(errors="ignore").encode() == raw:
                raise FeduqError(
                    f"{path}, line {number} is in UTF-8, but another is not. With epsilon, one row may not decide the "
                    "encoding of others. Save the whole file in UTF-8."
                )


def _check_one_separator(path: Path, separator: str, found: dict[str, Header], spaced: list[Line]) -> None:
    """Refuse a file whose rows decide the separator: another one gives an earlier header, or fits `columns` too.

    `found` holds the header under each separator that has one, and `spaced` the first lines as spaces split them.
    """
    header, padded = found[separator], any(cell.endswith(separator) for _, cells in spaced[:1] for cell in cells[:-1])
    for mark, other in found.items():
        tied = mark != separator and not (header.fit[0] or other.fit[0] or (mark == " " and padded))
        if len(other.names) > 1 and (tied or (other.fit[0] and other.last_line < header.last_line)):
            raise FeduqError(
                f"{path} can be split at {separator!r} or at {mark!r}, and with epsilon its rows may not decide that. "
                "Make the columns' names its first line."
            )


def _open(path: Path) -> Any:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _open_text(path: Path, encoding: str) -> TextIO:
    return io.TextIOWrapper(_open(path), encoding.replace("utf_8", "utf_8_sig"), newline="")


def _survey(path: Path) -> bytes:
    """Check the file against the limit on rows, and return a block of it from which to detect the encoding.

    That is the first block that is not plain ASCII, or else the first block.
    """
    sample, lines = b"", 0
    with _open(path) as file:
        while block := file.read(2**20) + file.readline(2**20):
            lines += block.count(b"\n")
            check_limit("rows", lines, str(path))
            if not sample or (sample.isascii() and not block.isascii()):
                sample = block
    return sample.removesuffix(b"\n") if len(sample) % 2 else sample  # UTF-16 goes in pairs


def _head(path: Path, encoding: str, separator: str) -> list[Line]:
    """Return the first lines as this separator splits them, up to the first that cannot be parsed."""
    head: list[Line] = []
    # After an error another separator may do better, and if not, the full pass reports it.
    with suppress(FeduqError), _open_text(path, encoding) as file:
        head.extend(islice(_lines(path, file, separator), HEAD))
    return head


def _holds_rows(cells: list[str], separator: str, text: int | None) -> bool:
    """Whether a cell has swallowed whole rows, as happens to all that lies between two stray quotes.

    The cell at the place `text` is prose, which may have any number of separators and lines.
    """
    spans = [(cell.count(separator), cell.count("\n")) for at, cell in enumerate(cells) if "\n" in cell and at != text]
    return len(cells) > 2 and any(marks == breaks * (len(cells) - 1) for marks, breaks in spans)


def _body(path: Path, file: TextIO, separator: str, header: Header, text: int | None) -> Iterator[Line | Block]:
    """Yield what follows the header: in blocks where each line is one whole row, and otherwise line by line."""
    number = sum(1 for _ in islice(_lines(path, file, separator), header.last_line))
    while part := file.read(_BLOCK) + file.readline():
        if len(part) <= _LONGEST_CELL and (block := split_block(part, separator, len(header.names), number + 1)):
            number += len(block.numbers)
            yield block
            continue
        rest = io.StringIO(part, newline="")
        for line in _lines(path, chain(rest, file), separator, number, True, text):  # a cell may run past the part
            number += 1
            yield line
            if rest.tell() == len(part):
                break


def _lines(
    path: Path, lines: Iterable[str], separator: str, number: int = 0, strict: bool = False, text: int | None = None
) -> Iterator[Line]:
    """Yield each row's number and cells. `number` rows came before.

    If `strict`, a quote that is never closed is an error, since it would swallow the rows after it.
    """
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 0
    try:
        for cells in reader:
            spanned, line = reader.line_num - line - 1, reader.line_num
            if strict and spanned and _holds_rows(cells, separator, text):
                raise csv.Error("one cell holds whole rows")
            number += 1
            yield number, cells
    except csv.Error as error:
        too_long = f"a cell has more than {_LONGEST_CELL:,} characters, or " * ("field limit" in str(error))
        raise FeduqError(
            f"{path}, row {number + 1}: {too_long}a quote is misplaced or never closed ({error})."
        ) from error

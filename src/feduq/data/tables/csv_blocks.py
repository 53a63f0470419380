"""Splitting many lines of delimited text at once, where each line is one whole row."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from feduq.data.tables.row_chunks import Block


def split_block(text: str, separator: str, width: int, first: int) -> Block | None:
    """Return the rows of whole lines, numbered from `first`, with the cells that Python's `csv` would give.

    Return None if some line needs a closer look: it has not `width` cells, or its quotes are not simple ones.
    """
    if separator == " " or text.startswith("\ufeff") or ('"' in text and not _simply_quoted(text, separator)):
        return None
    names, content = list(map(str, range(width))), text.encode()
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            csv.ReadOptions(column_names=names, use_threads=False, block_size=len(content) + 1),
            csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    columns = [column.combine_chunks() for column in table.columns]
    columns = [pc.ascii_ltrim(column, " ") for column in columns] if " " in text else columns
    return Block(np.arange(first, first + table.num_rows), columns)


def _simply_quoted(text: str, separator: str) -> bool:
    """Whether quotes stand only around whole cells, which hold no line break and begin with no space."""
    mark = re.escape(separator)
    cell = rf'(?:[^"{mark}\r\n]*|"(?:(?:[^" \r\n]|"")(?:[^"\r\n]|"")*)?")'
    return bool(pc.match_substring_regex(text, rf"^{cell}(?:[{mark}\r\n]{cell})*$").as_py())

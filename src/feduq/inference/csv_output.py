"""Writing predictions as CSV, one batch at a time."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feduq.data.rows import Array
from feduq.tasks.class_presentation import label_array

_TEXT = pa.large_string()
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def escape_formula(value: Any) -> Any:
    """Put an apostrophe in front of text that a spreadsheet would run as a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{value}" if risky and not _NUMBER.fullmatch(value) else value


def write_csv(tables: Iterable[pa.Table], classes: Sequence[Any], file: TextIO) -> None:
    """Write the headings of the tables of answers, and then a line for each of their rows."""
    labels = label_array(classes)
    members = pa.array(_set_members(classes if labels.type != pa.string() else labels.to_pylist()), _TEXT)

    def cells(column: pa.ChunkedArray) -> pa.Array:
        values = column.combine_chunks()
        if pa.types.is_list(values.type):
            names = members.take(pc.index_in(values.values, labels))
            values = pc.binary_join(pa.ListArray.from_arrays(values.offsets, names), pa.scalar("|", _TEXT))
        return _cells(values)

    for number, table in enumerate(tables):
        if not number:
            file.write(",".join(map(_cell, table.column_names)) + "\n")
        lines = pc.binary_join_element_wise(*map(cells, table.columns), pa.scalar(",", _TEXT), null_handling="replace")
        ended = pc.binary_join_element_wise(lines, *pa.array(["", "\n"], _TEXT))
        file.write(pc.binary_join(pa.ListArray.from_arrays([0, len(ended)], ended), pa.scalar("", _TEXT))[0].as_py())


def _cells(values: pa.Array) -> pa.Array:
    """Return a column's values as cells of CSV, with numbers spelt as Python spells them."""
    if pa.types.is_integer(values.type):
        return values.cast(_TEXT)
    if pa.types.is_boolean(values.type):
        return pc.if_else(values, "True", "False").cast(_TEXT)
    if pa.types.is_floating(values.type):
        return _float_cells(values.cast(pa.float64()))
    special = pc.match_substring_regex(values, r'^ *[=+\-@\t]|[,"\r\n]').to_numpy(zero_copy_only=False).astype(bool)
    return _replaced(values.cast(_TEXT), special, list(map(_cell, values.filter(special).to_pylist())))


def _float_cells(values: pa.Array) -> pa.Array:
    """Arrow's cast is far quicker than `repr`. It writes 1 for 1.0, 1e-7 for 1e-07, and 0.00001 for 1e-05."""
    numbers, texts = (values.fill_null(0.5) if values.null_count else values).to_numpy(), values.cast(_TEXT)
    sizes = np.abs(numbers)
    if (short := (sizes >= 1e-9) & (sizes < 1e-6)).any():
        texts = _replaced(texts, short, pc.binary_replace_slice(texts.filter(short), -1, -1, "0"))
    if (whole := sizes == np.floor(sizes)).any():
        texts = _replaced(texts, whole, pc.binary_replace_slice(texts.filter(whole), 99, 99, ".0"))
    other = ((sizes >= 1e-6) & (sizes < 1e-4)) | (sizes >= 1e10)
    return _replaced(texts, other, list(map(repr, numbers[other].tolist())))


def _replaced(texts: pa.Array, mask: Array, others: Any) -> pa.Array:
    return pc.replace_with_mask(texts, mask, pa.array(others, _TEXT)) if len(others) else texts


def _cell(text: str) -> str:
    """Return text as a cell that no spreadsheet runs, and in quotes if it needs them."""
    text = escape_formula(text)
    return _quoted(text) if re.search(r'[,"\r\n]', text) else text


def _quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _set_members(classes: Sequence[Any]) -> list[str]:
    """Return each label as the column `set` spells it. One that holds a bar is quoted, as a cell of CSV would be.

    Beside such a label, so is one that begins with a quote, which could pass for the start of a quoted one.
    """
    names = [str(label) for label in classes]
    if not any("|" in name for name in names):
        return names
    return [_quoted(name) if "|" in name or name.startswith('"') else name for name in names]

"""Tables whose format has types: workbooks, Parquet and DataFrames."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from feduq.config.settings import DataSettings
from feduq.data.limits import check_limit
from feduq.data.tables import header_detection
from feduq.data.tables.cells import Cells
from feduq.errors import FeduqError, cause, listing, warn


def read_workbook(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles that it does not know
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            heads = {
                sheet: list(islice(_lines(sheet), header_detection.HEAD))
                for sheet in book.worksheets
                if sheet.sheet_state == "visible"
            }
            found = {
                s: header
                for s, head in heads.items()
                if (header := header_detection.find_header(head, wanted, settings))
            }
            if not found:
                raise header_detection.no_header(str(path), max(heads.values(), key=len, default=[]), wanted, settings)
            sheet = max(found, key=lambda sheet: found[sheet].fit)
            if others := [s.title for s in found if s is not sheet]:
                warn(f'{path}: only the sheet "{sheet.title}" is read, and not {listing(others)}.')
            yield from header_detection.stretches(str(path), _lines(sheet), found[sheet], settings, None)
    except (OSError, BadZipFile, KeyError, ParseError) as error:
        raise FeduqError(f"{path} is damaged, locked with a password, or no .xlsx file ({cause(error)}).") from error


def _lines(sheet: Any) -> Iterator[header_detection.Line]:
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if value is None else str(value) for value in values]


def read_parquet(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            rows, columns = file.metadata.num_rows, file.metadata.num_columns
            _check_size(str(path), rows, columns)
            batches = file.iter_batches(max(1, 2**19 // max(1, columns))) if rows else [file.read()]
            start = 1
            for batch in batches:
                yield from_arrow(str(path), batch, settings, start)
                start += len(batch)
    except (OSError, pa.ArrowException) as error:
        raise FeduqError(f"{path} is damaged or no Parquet file ({cause(error)}).") from error


def from_frame(origin: str, frame: pd.DataFrame, settings: DataSettings) -> Cells:
    _check_size(origin, *frame.shape)
    columns = ((str(name), _simple(_from_series(series))) for name, series in frame.items())
    return Cells(origin, columns, np.arange(len(frame)), settings)


def from_arrow(origin: str, table: Any, settings: DataSettings, start: int = 0) -> Cells:
    _check_size(origin, table.num_rows, table.num_columns)
    columns = zip(table.column_names, map(_simple, table.columns), strict=True)
    return Cells(origin, columns, np.arange(start, start + table.num_rows), settings)


def _check_size(origin: str, rows: int, columns: int) -> None:
    check_limit("rows", rows, origin)
    check_limit("columns", columns, origin)


def _from_series(series: pd.Series) -> Any:
    try:
        return pa.array(series, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # numbers and words in one column
        return pa.array(series.map(str).where(series.notna()), pa.large_string(), from_pandas=True)


def _simple(values: Any) -> pa.Array:
    """Numbers as they are, and all else as the text that a CSV file would hold."""
    values = values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
    kind = values.type
    if pa.types.is_dictionary(kind):
        return _simple(values.dictionary_decode()).dictionary_encode()
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return values.cast(pa.float32()) if pa.types.is_float16(kind) else values
    if pa.types.is_decimal(kind) or pa.types.is_duration(kind):
        return pa.array(values.to_pandas().map(_amount, na_action="ignore"), pa.float64(), from_pandas=True)
    if pa.types.is_boolean(kind):
        return pc.if_else(values, "True", "False").cast(pa.large_string())
    try:
        return values.cast(pa.large_string())
    except pa.ArrowException:
        return pa.array([None if value is None else str(value) for value in values.to_pylist()], pa.large_string())


def _amount(value: Any) -> float:
    return float(value.total_seconds() if isinstance(value, pd.Timedelta) else value)

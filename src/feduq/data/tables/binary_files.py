"""Reading Excel and Parquet files."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pyarrow as pa

from feduq.config.settings import DataSettings
from feduq.data.limits import check_table_size
from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.dataframes_and_arrow import from_arrow
from feduq.data.tables.header_detection import HEAD, Line, find_header, no_header
from feduq.data.tables.row_chunks import read_chunks
from feduq.errors import FeduqError, cause, listing, warn


def read_workbook(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield in chunks the rows of the visible sheet whose header fits best."""
    from openpyxl import load_workbook

    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of styles that it does not know
            book = load_workbook(path, read_only=True, data_only=True)
        with closing(book):
            visible = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            heads = {sheet: list(islice(_lines(sheet, settings), HEAD)) for sheet in visible}
            found = {sheet: header for sheet, head in heads.items() if (header := find_header(head, wanted, settings))}
            if not found:
                raise no_header(str(path), max(heads.values(), key=len, default=[]), wanted, settings)
            sheet = max(found, key=lambda sheet: found[sheet].fit)
            if others := [s.title for s in found if s is not sheet]:
                warn(f'{path}: only the sheet "{sheet.title}" is read, and not {listing(others)}.')
            yield from read_chunks(str(path), _lines(sheet, settings), found[sheet], settings, None)
    except (OSError, BadZipFile, KeyError, ParseError) as error:
        raise FeduqError(f"{path} is damaged, locked with a password, or no .xlsx file ({cause(error)}).") from error
    except FeduqError:
        raise
    except (TypeError, ValueError, IndexError, AttributeError) as error:  # openpyxl checks every style strictly
        raise FeduqError(
            f"{path} has styles or other parts that cannot be read ({cause(error)}). Open it in a spreadsheet program "
            "and save it again, or save it as CSV."
        ) from error


def _lines(sheet: Any, settings: DataSettings) -> Iterator[Line]:
    spelt = _unambiguous if is_private(settings) and settings.decimal == "comma" else str
    sheet.reset_dimensions()  # some programs record a wrong size, which would cut the table short
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        yield number, ["" if value is None else spelt(value) for value in values]


def _unambiguous(value: object) -> str:
    """Return a cell as text. The number 1.234 becomes 1.2340, whose point cannot be one between thousands."""
    return re.sub(r"\.\d{3}(?!\d)", r"\g<0>0", str(value)) if isinstance(value, float) else str(value)


def parquet_library() -> Any:
    """Return pyarrow's module for Parquet, which some builds of it leave out."""
    try:
        return import_module("pyarrow.parquet")
    except ImportError as error:
        raise FeduqError(
            "Parquet needs a pyarrow that was built with it. Use CSV, or run: pip install --force-reinstall pyarrow"
        ) from error


def read_parquet(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield a Parquet file's rows in chunks. The file names its own columns, so `wanted` is not needed."""
    library = parquet_library()
    try:
        with library.ParquetFile(path) as file:
            rows, columns = file.metadata.num_rows, file.metadata.num_columns
            check_table_size(str(path), rows, columns)
            batches = file.iter_batches(max(1, 2**19 // max(1, columns))) if rows else [file.read()]
            start = 1
            for batch in batches:
                yield from_arrow(str(path), batch, settings, start)
                start += len(batch)
    except (OSError, pa.ArrowException) as error:
        raise FeduqError(f"{path} is damaged or no Parquet file ({cause(error)}).") from error

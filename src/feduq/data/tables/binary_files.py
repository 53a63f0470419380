"""Reading Excel files, and Parquet files and folders."""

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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it does not know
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


def parquet_parts(folder: Path) -> Iterator[Path]:
    """Yield the Parquet files under a folder, without the hidden ones and those that Spark marks with an underscore."""
    for path in folder.rglob("*"):
        if path.suffix.lower() in (".parquet", ".pq") and path.is_file():
            parts = path.relative_to(folder).parts
            if not any(part.startswith((".", "_")) and "=" not in part for part in parts):
                yield path


def read_parquet_folder(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield the rows of all Parquet files under a folder. A folder such as site=north gives a column of text."""
    parquet_library()
    from pyarrow import dataset

    if (path / "_delta_log").exists() or (path / ".hoodie").exists() or any(path.glob("metadata/*.metadata.json")):
        raise FeduqError(f"{path} keeps a table's versions, and so deleted rows too. Export it as plain Parquet.")
    files = sorted(parquet_parts(path), key=lambda file: re.sub(r"\d+", lambda run: run[0].zfill(20), str(file)))
    folders = [part for file in files for part in file.relative_to(path).parent.parts if "=" in part]
    names = list(map(str, files))
    try:
        stored = pa.unify_schemas([*map(parquet_library().read_schema, names)], promote_options="permissive")
        keys = dict.fromkeys(part.partition("=")[0] for part in folders)
        added = [pa.field(name, pa.string()) for name in keys if name not in stored.names]  # as text, 007 stays
        hive, schema = dataset.partitioning(pa.schema(added), flavor="hive"), pa.schema([*stored, *added])
        table = dataset.dataset(names, schema, "parquet", partitioning=hive, partition_base_dir=str(path))
        check_table_size(str(path), rows := table.count_rows(), len(schema))
        start, size = 1, max(1, 2**19 // len(schema))
        for batch in table.to_batches(batch_size=size, fragment_readahead=1) if rows else [schema.empty_table()]:
            yield from_arrow(str(path), batch, settings, start)
            start += len(batch)
    except (OSError, pa.ArrowException) as error:
        raise FeduqError(f"{path} has Parquet files that are damaged or do not agree ({cause(error)}).") from error

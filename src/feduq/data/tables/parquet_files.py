"""Reading Parquet files."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import pyarrow as pa

from feduq.config.settings import DataSettings
from feduq.data.limits import check_table_size
from feduq.data.tables.cells import Cells
from feduq.data.tables.dataframes_and_arrow import from_arrow
from feduq.errors import FeduqError, cause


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

"""Writing predictions as Parquet, one row group at a time."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from feduq.data.tables.parquet_files import parquet_library

_ROW_GROUP = 2**24  # bytes in memory


def write_parquet(tables: Iterator[pa.Table], path: Path) -> None:
    """Write the tables of answers, of which there is at least one, into one file."""
    library, group = parquet_library(), [next(tables)]
    size, schema = group[0].nbytes, group[0].schema
    with path.open("wb") as file, library.ParquetWriter(file, schema) as writer:
        for table in tables:
            if size >= _ROW_GROUP:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
            group.append(table)
            size += table.nbytes
        writer.write_table(pa.concat_tables(group))

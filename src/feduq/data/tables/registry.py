"""The readers of table files, by suffix. A file with any other suffix is read as delimited text."""

from feduq.data.tables.binary_files import read_parquet, read_workbook

# A reader takes a path, the column names to look for and the data settings. It yields at least one chunk of `Cells`.
READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
}

"""The readers of table files, by suffix. A file with any other suffix is read as delimited text."""

from feduq.data.tables.binary_files import read_parquet, read_workbook
from feduq.data.tables.statistics_files import read_sas, read_spss, read_stata

# A reader takes a path, the column names to look for and the data settings. It yields at least one chunk of `Cells`.
READERS = {
    ".xlsx": read_workbook,
    ".xlsm": read_workbook,
    ".parquet": read_parquet,
    ".pq": read_parquet,
    ".dta": read_stata,
    ".sav": read_spss,
    ".zsav": read_spss,
    ".sas7bdat": read_sas,
    ".xpt": read_sas,
}

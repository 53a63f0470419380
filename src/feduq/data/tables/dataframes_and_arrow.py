"""Converting pandas DataFrames and Arrow tables to `Cells`."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from feduq.config.settings import DataSettings
from feduq.data.limits import check_table_size
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key


def from_frame(origin: str, frame: pd.DataFrame, settings: DataSettings, start: int = 0) -> Cells:
    """Convert a DataFrame to cells. Messages number its rows from `start`."""
    check_table_size(origin, *frame.shape)
    both = [*frame.items(), *_index_columns(frame, settings).items()]
    columns = ((str(name), _simple(_from_series(series))) for name, series in both)
    cells = Cells(origin, columns, np.arange(start, start + len(frame)), settings)
    cells.typed = True
    cells.durations = {key(str(name)) for name, kind in frame.dtypes.items() if kind.kind == "m"}
    return cells


def _index_columns(frame: pd.DataFrame, settings: DataSettings) -> dict[str, pd.Series]:
    """Return the levels of the index that a setting names, and with `window` one of dates. The others are left out."""
    taken = {key(str(name)) for name in frame.columns}
    named = {key(name) for name in (settings.time, settings.group, settings.worker_column) if name}
    found = {}
    for level, title in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        dates = isinstance(values, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex)
        name = str(title if title is not None else settings.time if dates and settings.time else "index")
        if key(name) not in taken and (key(name) in named or (dates and settings.window)):
            found[name] = pd.Series(values)
    return found


def from_arrow(origin: str, table: Any, settings: DataSettings, start: int = 0) -> Cells:
    """Convert an Arrow table or record batch to cells. Messages number its rows from `start`."""
    check_table_size(origin, table.num_rows, table.num_columns)
    columns = zip(table.column_names, map(_simple, table.columns), strict=True)
    cells = Cells(origin, columns, np.arange(start, start + table.num_rows), settings)
    for name, values in zip(table.column_names, table.columns, strict=True):
        cells.column(name).stored = values
    cells.typed = True
    cells.durations = {key(field.name) for field in table.schema if pa.types.is_duration(field.type)}
    return cells


def _from_series(series: pd.Series) -> Any:
    """Convert a column to Arrow. A period counts as its start, and what Arrow has no type for becomes its text."""
    kind = series.dtype
    if isinstance(kind, pd.CategoricalDtype):
        codes = series.cat.codes.to_numpy()
        return pa.DictionaryArray.from_arrays(codes, _simple(_from_series(pd.Series(kind.categories))), mask=codes < 0)
    if isinstance(kind, pd.SparseDtype):
        return _from_series(series.sparse.to_dense())
    if isinstance(kind, pd.PeriodDtype):
        series = series.dt.start_time
    elif isinstance(kind, np.dtype) and kind.kind in "iuf":  # Arrow takes no other byte order, and no long double
        series = series.astype(float if kind.itemsize > 8 else kind.newbyteorder("="))
    if not isinstance(kind, pd.IntervalDtype):
        with suppress(pa.ArrowException, OverflowError, UnicodeError):  # as for numbers and words in one column
            return pa.array(series, from_pandas=True)
    texts = [str(value).encode(errors="backslashreplace").decode() for value in series]
    return pa.array(texts, pa.large_string(), mask=series.isna().to_numpy())


def _simple(values: Any) -> pa.Array:
    """Convert a column to numbers or text. Numbers stay numbers, and the rest becomes the text that a CSV file holds.

    Decimals and durations (in seconds) become floats, and a categorical column stays categorical.
    """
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

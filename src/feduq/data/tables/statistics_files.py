"""Reading the files of Stata, SPSS and SAS. Each is read whole, and names its own columns."""

import re
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd
from pandas.io.sas.sas_constants import sas_date_formats, sas_datetime_formats

from feduq.config.settings import DataSettings
from feduq.data.labels import plain
from feduq.data.tables.cells import Cells, is_private
from feduq.data.tables.column_names import key
from feduq.data.tables.dataframes_and_arrow import from_frame
from feduq.errors import FeduqError, cause, need_extra

_STATA_MISSING = 2_147_483_621  # the codes from here on stand for . and .a to .z
_STATA_TIME = re.compile(r"%tc[HhMmSsAaPp:._]+")  # the format of a time stamp that shows no date
_SAS_TIMES = ("TIME", "TIMEAMPM", "TOD", "HHMM", "MMSS", "E8601TM", "B8601TM", "IS8601TM")


def read_stata(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield the rows of a .dta file."""
    # pandas' own labelling refuses a label that two codes share, and makes a category of any number that has one.
    with _reading(path, "Stata"), pd.read_stata(path, convert_categoricals=False, iterator=True) as reader:
        frame, sets = reader.read(), reader.value_labels()
        labels = {
            name: {code: word for code, word in sets.get(own, {}).items() if code < _STATA_MISSING}
            for name, own in zip(frame, reader._lbllist, strict=True)
        }
        for name in compress(list(frame), map(_STATA_TIME.fullmatch, reader._fmtlist)):
            frame[name] = frame[name].dt.time
    yield _labelled(path, frame, labels, settings)


def read_spss(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield the rows of a .sav or .zsav file. The codes that it declares missing are gaps."""
    need_extra("spss", "pyreadstat", f"{path} needs")
    import pyreadstat

    with _reading(path, "SPSS", pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
        frame, facts = pyreadstat.read_sav(str(path))
    yield _labelled(path, frame, facts.variable_value_labels, settings)


def read_sas(path: Path, wanted: Sequence[str], settings: DataSettings) -> Iterator[Cells]:
    """Yield the rows of a .sas7bdat file, or of a transport file of version 5 or 8."""
    need_extra("spss", "pyreadstat", f"{path} is a SAS file. As those of SPSS, it needs")
    import pyreadstat

    # pyreadstat would leave many formats of dates as numbers, and take the whole days from a duration.
    transport = path.suffix.lower() == ".xpt"
    reader: Callable[..., Any] = pyreadstat.read_xport if transport else pyreadstat.read_sas7bdat
    read = partial(reader, str(path), disable_datetime_conversion=True)
    with _reading(path, "SAS", pyreadstat.ReadstatError, pyreadstat.PyreadstatError):
        try:
            frame, facts = read()
        except UnicodeDecodeError:  # a transport file does not name its encoding
            frame, facts = read(encoding="WINDOWS-1252")
        for name in frame.select_dtypes("number"):
            form = (facts.original_variable_types.get(name) or "").upper().rstrip("0123456789.")
            if form in _SAS_TIMES:
                times = pd.to_timedelta(frame[name], unit="s").dt.round("us")
                frame[name] = times.map(lambda own: str(own).removeprefix("0 days "), na_action="ignore")
            elif form in (*sas_date_formats, *sas_datetime_formats):
                unit = "s" if form in sas_datetime_formats else "D"
                frame[name] = pd.to_datetime(frame[name], unit=unit, origin="1960-01-01")
    yield from_frame(str(path), frame, settings, start=1)


@contextmanager
def _reading(path: Path, program: str, *errors: type[Exception]) -> Iterator[None]:
    errors += (OSError, ValueError, LookupError, TypeError, StopIteration, struct.error)
    try:
        yield
    except errors as error:
        raise FeduqError(
            f"{path} is damaged, or no {program} file that feduq can read ({cause(error)}). Save it as CSV."
        ) from error


def _labelled(
    path: Path, frame: pd.DataFrame, labels: Mapping[str, Mapping[Any, str]], settings: DataSettings
) -> Cells:
    """Return the cells, in which a column with more labels than values without one is a category of those labels.

    So an age with a label for 99 stays a number. With epsilon the rows may not decide, and two labels are enough.
    """
    codes = {}
    for name, words in labels.items():
        values, found = frame[name], frame[name].dropna().unique()
        if len(words) > (1 if is_private(settings) else sum(value not in words for value in found)):
            frame[name] = values.map({own: words.get(own) or str(plain(own)) for own in found}).astype("category")
            codes[key(name)] = pd.to_numeric(values, errors="coerce").to_numpy(float)
    cells = from_frame(str(path), frame, settings, start=1)
    cells.labelled_numbers = codes
    return cells

"""Reading and naming the user's data sources. All data comes in through this module, whatever its form."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from feduq.config.settings import DataSettings
from feduq.data.arrays import from_arrays, one_each, read_npz
from feduq.data.follow_up import follow_up_of_arrays, follow_up_of_table
from feduq.data.image_files import holds_images, read_folder
from feduq.data.named_datasets import is_named, read_named
from feduq.data.rows import Array, Rows
from feduq.data.tables.binary_files import parquet_parts
from feduq.data.tables.cells import Cells
from feduq.data.tables.column_names import key
from feduq.data.tables.dataframes_and_arrow import from_frame
from feduq.data.tables.header_detection import NothingWanted
from feduq.data.tables.second_headers import second_header_rows
from feduq.data.tables.table import Table, read_table, stream_table, table_rows, with_labels
from feduq.data.tensor_fields import LABEL_KEYS, has_fields, without_labels
from feduq.data.torch_datasets import read_dataset
from feduq.errors import FeduqError

_UNREAD = {
    **dict.fromkeys(
        (".pkl", ".pickle", ".pt", ".pth"), "is a pickle, which feduq never loads. Save it as .npz or CSV."
    ),
    **dict.fromkeys((".xls", ".ods", ".numbers"), "is a kind of workbook that feduq does not read. Save it as .xlsx."),
    **dict.fromkeys((".png", ".jpg", ".jpeg"), "is a single image. Name the folder that holds it."),
    ".npy": "is a single array. Save it with numpy.savez(path, x=x, y=y).",
    ".zip": "is an archive. Unpack it first.",
}


def _whole(cells: Cells) -> Cells:
    return cells


def read(
    source: Any,
    origin: str,
    settings: DataSettings,
    labelled: bool,
    features: Sequence[str] = (),
    select: Callable[[Cells], Cells] = _whole,
) -> Rows:
    """Read one data set from a path, a data set's name, a DataFrame, a Dataset, an array or a pair (x, y).

    `origin` names it in messages unless it is a file. `features` are column names that help to find a table's header.
    `select` gives the part of a table's file that is to be read.
    """
    if labelled and settings.event and not (_is_pair(source) or _has_columns(source)):
        raise FeduqError(f"{origin} has one label for a row. For survival, pass a table, an .npz file or (x, y).")
    if isinstance(source, str | PathLike):
        rows = _read_path(fspath(source), settings, labelled, features, select)
    elif isinstance(source, pd.DataFrame):
        rows = table_rows(from_frame(origin, source, settings), labelled, source)
    elif isinstance(source, torch.utils.data.Dataset) or _is_like_a_dataset(source):
        rows = read_dataset(origin, source, labelled)
    elif isinstance(source, Mapping):
        rows = from_arrays(origin, *without_labels(source))
    elif not _is_pair(source):
        rows = from_arrays(origin, source)
    elif isinstance(source[0], pd.DataFrame):
        rows = table_rows(from_frame(origin, source[0], settings), False, source[0])
        if labelled and settings.event and key(settings.event) in rows.x.cells.columns and np.ndim(source[1]) == 1:
            y = follow_up_of_table(rows.x.cells, one_each(origin, "y", source[1], len(rows)))
        else:
            y = _labels(origin, source[1], len(rows), settings)
        rows.x.cells.given_labels = y
        rows = with_labels(rows.x, y) if labelled else replace(rows, y=y)
    else:
        rows = from_arrays(origin, source[0])
        rows = rows if source[1] is None else replace(rows, y=_labels(origin, source[1], len(rows), settings))
    if labelled and rows.y is None:
        raise FeduqError(f'{rows.origin} has no labels. Give (x, y), or an .npz file with "x" and "y".')
    return rows


def read_cohort(source: Any, origin: str, settings: DataSettings, select: Callable[[Cells], Cells] = _whole) -> Rows:
    """Read a data set that is only to be described. A table then needs no target: all its rows get one label."""
    if settings.target is None and isinstance(source, pd.DataFrame):
        cells = from_frame(origin, source, settings)
    elif settings.target is None and isinstance(source, str | PathLike) and _is_table(Path(source)):
        try:
            cells = read_table(Path(source), (), settings)
        except NothingWanted as error:
            cells = read_table(Path(source), error.names, settings)
        cells = select(cells)
    else:
        return read(source, origin, settings, labelled=True, select=select)
    table = Table(cells, np.arange(second_header_rows(cells) if cells.typed else 0, len(cells)))
    return with_labels(table, np.zeros(len(table), np.int64))


def _labels(origin: str, y: Any, rows: int, settings: DataSettings) -> Array:
    return follow_up_of_arrays(origin, y, rows, settings) if settings.event else one_each(origin, "y", y, rows)


def read_in_parts(source: Any, settings: DataSettings, features: Sequence[str], ahead: int = 0) -> Iterator[Rows]:
    """Yield unlabelled rows. A table file comes in chunks, so that it takes little memory however long it is.

    A chunk lasts while at most `ahead` later ones have come. Windows need the rows before them, so their table comes
    whole.
    """
    if comes_in_chunks(source, settings, features):
        return _short_lived(stream_table(Path(source), features, settings), ahead)
    return iter([read(source, "The input", settings, False, features)])


def comes_in_chunks(source: Any, settings: DataSettings, features: Sequence[str]) -> bool:
    """Whether `read_in_parts` gives this source in chunks of bounded size."""
    return bool(features) and not settings.window and isinstance(source, str | PathLike) and _is_table(Path(source))


def several(sources: Any) -> bool:
    """Whether `sources` is a collection of data sets, and not a single one."""
    if isinstance(sources, Mapping):
        return not _is_one_input(sources)
    return isinstance(sources, list | tuple) and not _is_pair(sources)


def named(sources: Any, word: str) -> dict[str, Any]:
    """Return the sources by name. A name is the source's key, its file's stem, or `word` and its position."""
    if isinstance(sources, Mapping) and several(sources):
        return {str(name): source for name, source in sources.items()}
    items = list(sources) if several(sources) else [sources]
    if items and all(isinstance(item, str | PathLike) for item in items):
        return dict(zip(_file_names([Path(item) for item in items]), items, strict=True))
    names = numbered(word, len(items)) if several(sources) else [word]
    return dict(zip(names, items, strict=True))


def numbered(word: str, count: int) -> list[str]:
    """Return `count` names such as worker-07, padded so that their sorted order is their numerical order."""
    return [f"{word}-{number:0{len(str(count - 1))}}" for number in range(count)]


def recorded(sources: Any) -> list[str] | None:
    """Return the sources as a config file can name them, or None if any is held in memory."""
    items = [] if sources is None else list(named(sources, "").values())
    if not items or not all(isinstance(item, str | PathLike) for item in items):
        return None
    return [path if is_named(path) else str(Path(path).absolute()) for path in map(fspath, items)]


def _short_lived(chunks: Iterator[Cells], ahead: int) -> Iterator[Rows]:
    """Cells and their columns refer to each other, and would pile up until Python next looks for such cycles."""
    alive = deque[Cells]()
    for cells in chunks:
        if len(alive) > ahead:
            alive.popleft().columns.clear()
        alive.append(cells)
        yield table_rows(cells, False)


def _is_one_input(source: Mapping[Any, Any]) -> bool:
    """Whether this dict is one data set, as a tokenizer gives it or with "labels", and not data sets by name."""
    arrays = all(isinstance(own, np.ndarray | torch.Tensor | list) for own in source.values())
    return arrays and not source.keys().isdisjoint((*LABEL_KEYS, "input_ids", "pixel_values"))


def _is_pair(source: Any) -> bool:
    """Whether this is one data set given as (x, y), and not a collection of two."""
    if not isinstance(source, list | tuple) or len(source) != 2:
        return False
    x, y = source
    if isinstance(source, tuple):
        if isinstance(x, tuple) and has_fields(x) and not isinstance(y, tuple):
            return isinstance(y, np.ndarray | torch.Tensor | list | pd.Series)
        both_sets = isinstance(x, pd.DataFrame) and isinstance(y, pd.DataFrame) and y.shape[1] > 1
        both_sets = both_sets and (y.shape[1] > 2 or y.columns.isin(x.columns).any())  # or y is a time and an event
        return not (both_sets or isinstance(x, tuple | str | PathLike | torch.utils.data.Dataset))
    return isinstance(x, np.ndarray | torch.Tensor) and np.ndim(y) == 1 < x.ndim


def _file_names(paths: list[Path]) -> list[str]:
    """Name files by their stems, with as many folders in front as it takes to tell equal ones apart."""
    trails = [(*path.resolve().parent.parts, _stem(path)) for path in paths]
    for path, trail in zip(paths, trails, strict=True):
        if trails.count(trail) > 1:
            raise FeduqError(f"{path} is given twice, or beside another file of the same name.")
    depths = [1] * len(paths)
    while True:
        names = ["/".join(trail[-depth:]) for trail, depth in zip(trails, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]


def _stem(path: Path) -> str:
    if str(path).startswith("hf:"):
        return path.name.removeprefix("hf:").replace(":", "_")
    if path.is_dir():
        return path.resolve().name.removesuffix(".parquet")
    return Path(path.name.removesuffix(".gz")).stem


def _is_like_a_dataset(source: Any) -> bool:
    """Whether this is some other object with a length and items. DataLoader takes those, and so does feduq."""
    known = isinstance(source, Sequence | Mapping) or (hasattr(source, "shape") and not hasattr(source, "features"))
    return not known and hasattr(source, "__getitem__") and hasattr(source, "__len__")


def _has_columns(source: Any) -> bool:
    """Whether this is a table or an .npz file, or a path that will get an error of its own."""
    if isinstance(source, str | PathLike):
        return not is_named(fspath(source)) and (_is_table(Path(source)) or not Path(source).is_dir())
    return isinstance(source, pd.DataFrame)


def _is_table(path: Path) -> bool:
    if path.is_dir():
        return not is_named(str(path)) and not holds_images(path) and any(parquet_parts(path))
    return path.is_file() and not is_named(str(path)) and path.suffix.lower() not in (".npz", *_UNREAD)


def _read_path(
    source: str, settings: DataSettings, labelled: bool, features: Sequence[str], select: Callable[[Cells], Cells]
) -> Rows:
    path = Path(source)
    if is_named(source):
        return read_named(source, settings, labelled)
    if _is_table(path):
        if not labelled and not features:
            raise FeduqError(f"{path} is read as a table, but the model is not for tables.")
        wanted = [settings.target] if labelled and settings.target else features
        return table_rows(select(read_table(path, wanted, settings)), labelled)
    if path.is_dir():
        return read_folder(path, settings.image_size, labelled)
    if not path.is_file():
        raise FeduqError(f"{path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() in _UNREAD:
        raise FeduqError(f"{path} {_UNREAD[path.suffix.lower()]}")
    if not labelled:
        return read_npz(path, None, None, lambda *_: None)
    return read_npz(path, settings.group, settings.worker_column, partial(_npz_labels, str(path), settings))


def _npz_labels(origin: str, settings: DataSettings, file: Mapping[str, Array], rows: int) -> Array:
    if settings.event and settings.event in file:
        return follow_up_of_arrays(origin, file["y"], rows, settings, file[settings.event])
    return _labels(origin, file["y"], rows, settings)

"""The one door through which the user's data comes in, whatever its form."""

from collections import Counter
from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np
import torch

from feduq.config.settings import Settings
from feduq.data.arrays import from_arrays, read_npz
from feduq.data.named import is_named, read_named
from feduq.data.rows import Rows
from feduq.errors import FeduqError


def read(source: Any, origin: str, settings: Settings, labelled: bool) -> Rows:
    """Read one data set. `origin` names it in messages, unless it is a file."""
    if isinstance(source, str | PathLike):
        rows = _read_path(fspath(source), settings)
    elif _is_pair(source):
        rows = from_arrays(origin, *source)
    else:
        rows = from_arrays(origin, source)
    if labelled and rows.y is None:
        raise FeduqError(f'{rows.origin} has no labels. Give (x, y), or an .npz file with "x" and "y".')
    return rows


def several(sources: Any) -> bool:
    """Whether this is a collection of data sets, and not one."""
    return isinstance(sources, Mapping) or (isinstance(sources, list | tuple) and not _is_pair(sources))


def named(sources: Any, word: str) -> dict[str, Any]:
    """Name each data set: by its key, by its file's stem, or by `word` and its place."""
    if isinstance(sources, Mapping):
        return {str(name): source for name, source in sources.items()}
    items = list(sources) if several(sources) else [sources]
    if items and all(isinstance(item, str | PathLike) for item in items):
        return dict(zip(_file_names([Path(item) for item in items]), items, strict=True))
    names = numbered(word, len(items)) if several(sources) else [word]
    return dict(zip(names, items, strict=True))


def numbered(word: str, count: int) -> list[str]:
    """Names whose sorted order is their numerical order."""
    return [f"{word}-{number:0{len(str(count - 1))}}" for number in range(count)]


def recorded(sources: Any) -> list[str] | None:
    """The sources as a config file can name them, or None if they are held in memory."""
    items = list(named(sources, "").values())
    if not items or not all(isinstance(item, str | PathLike) for item in items):
        return None
    return [path if is_named(path) else str(Path(path).absolute()) for path in map(fspath, items)]


def _is_pair(source: Any) -> bool:
    if not isinstance(source, list | tuple) or len(source) != 2:
        return False
    x, y = source
    if isinstance(source, tuple):
        return not isinstance(x, tuple | str | PathLike)
    return isinstance(x, np.ndarray | torch.Tensor) and np.ndim(y) == 1 < x.ndim


def _file_names(paths: list[Path]) -> list[str]:
    """Stems, with as many folders in front as it takes to tell equal ones apart."""
    trails = [(*path.resolve().parent.parts, Path(path.absolute().name.removesuffix(".gz")).stem) for path in paths]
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


def _read_path(source: str, settings: Settings) -> Rows:
    if is_named(source):
        return read_named(source)
    path = Path(source)
    if not path.exists():
        raise FeduqError(f"{path} does not exist.")
    if path.suffix.lower() != ".npz":
        raise FeduqError(f"{path} is not an .npz file. feduq never loads pickles, such as .pkl and .pt files.")
    return read_npz(path, settings.group)

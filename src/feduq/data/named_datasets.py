"""Data sets that are asked for by name: `digits`, and `hf:NAME:SPLIT` through the datasets library."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feduq.config.settings import DataSettings
from feduq.data.image_files import image_files
from feduq.data.rows import Rows
from feduq.data.tables.dataframes_and_arrow import from_arrow
from feduq.data.tables.table import table_rows
from feduq.errors import FeduqError, cause, missing_extra


def is_named(source: str) -> bool:
    """Whether the source is the name of a data set, and not a path."""
    return source == "digits" or source.startswith("hf:")


def read_named(source: str, settings: DataSettings, labelled: bool) -> Rows:
    """Load the data set of that name."""
    return _digits() if source == "digits" else _hugging_face(source, settings, labelled)


def _digits() -> Rows:
    """Load scikit-learn's 8×8 digits (Alpaydin and Kaynak, UCI) as uint8 images."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return Rows("digits", np.round(digits.images * (255 / 16)).astype(np.uint8), digits.target)


def _hugging_face(source: str, settings: DataSettings, labelled: bool) -> Rows:
    """Load one split from Hugging Face: as images if it has a column of them, or else as a table."""
    name, _, split = source.removeprefix("hf:").rpartition(":")
    if not name or not split:
        raise FeduqError(f"Write {source} as hf:NAME:SPLIT, such as hf:ylecun/mnist:train.")
    try:
        import datasets
    except ImportError as error:
        raise missing_extra("hf", f"{source} needs") from error
    try:
        dataset = datasets.load_dataset(name, split=split)
    except Exception as error:
        raise FeduqError(f"Cannot load {source} ({cause(error)}).") from error
    table, kinds = dataset.with_format("arrow")[:], dataset.features
    labels = [column for column, kind in kinds.items() if isinstance(kind, datasets.ClassLabel)]
    images = [column for column, kind in kinds.items() if isinstance(kind, datasets.Image)]
    columns = {column: table[column] for column in kinds if column not in images}
    columns |= {column: _names(table[column], kinds[column].names) for column in labels}
    target = settings.target or (labels[0] if len(labels) == 1 else None)
    columns = columns or {"row": pa.array(range(len(table)))}
    rows = table_rows(from_arrow(source, pa.table(columns), replace(settings, target=target)), labelled)
    if not images:
        return rows
    cells = enumerate(table[images[0]].to_pylist())
    files = [(f"{source}, row {row}", cell["bytes"] or Path(cell["path"])) for row, cell in cells]
    return replace(rows, x=image_files(files, settings.image_size)[rows.x.rows])


def _names(numbers: Any, names: list[str]) -> Any:
    """Turn class numbers into a categorical column of their names. The library marks a row without a label by -1."""
    return pa.array([None if n is None or n < 0 else names[n] for n in numbers.to_pylist()]).dictionary_encode()

"""The rows that a job began with, which a site finds again in a file that has grown since.

It keeps a hash and a line number for each row, and no copy of any. New rows may stand anywhere in the file.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from safetensors.numpy import load_file, save

from feduq.atomic_write import write_whole
from feduq.config.settings import Settings
from feduq.data.checksums import rows_checksum
from feduq.data.labels import group_keys
from feduq.data.row_keys import LABEL, mixed, row_keys
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.cells import Cells
from feduq.errors import Refusal
from feduq.progress import log
from feduq.seeds import derive


class JobRows:
    """Selects from a source the rows that it had when `record` was called. Until then it selects all."""

    def __init__(self, path: Path) -> None:
        self._path, self._seen = path, dict[str, Array]()
        self._began = load_file(path) if path.exists() else {}

    def of_cells(self, cells: Cells) -> Cells:
        """Return a table as it was. That comes before any reading of its cells, in which new rows would have a say."""
        places = self._places(cells.origin, _of_cells(cells))
        self._seen["numbers"] = cells.row_numbers
        return cells if places is None else _taken(cells, places, self._began["numbers"])

    def of_rows(self, rows: Rows) -> Rows:
        """Return arrays or images as they were."""
        keys = row_keys(rows, (LABEL,))
        if rows.groups is not None:
            names, codes = group_keys(rows.groups)
            keys = mixed(keys + np.array([derive(name) for name in names], np.uint64)[codes])
        places = self._places(rows.origin, keys)
        return rows if places is None else rows.take(places)

    def checksum(self, rows: Rows) -> str:
        """Return the checksum of the selected rows as they were first read. It also covers what lay around them."""
        return self._began["checksum"].tobytes().decode() if self._began else rows_checksum(rows)

    def record(self, checksum: str) -> None:
        """Store the hashes of the rows that were read last, unless the job has begun already."""
        if self._seen and not self._began:
            self._began = self._seen | {"checksum": np.frombuffer(checksum.encode(), np.uint8)}
            write_whole(self._path, save(self._began))

    def _places(self, origin: str, keys: Array) -> Index | None:
        """Return where the job's rows now are, in their first order, or None if they are just these."""
        self._seen = {"keys": keys}
        if not self._began or np.array_equal(began := self._began["keys"], keys):
            return None
        places = pd.Index(keys).get_indexer(pd.Index(began))
        if lost := int((places < 0).sum()):
            advice = "Rows may be added, but none changed or removed. Undo that, or start the job again."
            raise Refusal(
                f"{origin} has changed or lost {lost:,} of the {len(began):,} rows that the job began with. {advice}",
                f"Its rows have changed since the job began. {advice}",
            )
        if added := len(keys) - len(began):
            log.info(f"{origin} has {added:,} new rows. This job keeps its {len(began):,}, and the next takes all.")
        return np.asarray(places)


def reading_options(settings: Settings) -> str:
    """Return the options of a worker that say what its cells mean, as a text that a job can be held to."""
    lists = sorted(settings.missing), sorted(settings.categorical), settings.columns
    return json.dumps([*lists, settings.target, settings.decimal, settings.date_order])


def _of_cells(cells: Cells) -> Array:
    """Hash each row's cells as they are written, with the columns' names and the number of equal rows before it."""
    keys = np.zeros(len(cells), np.uint64)
    for name, column in cells.columns.items():
        coded = column.raw.dictionary_encode(null_encoding="encode")
        words = coded.dictionary.cast(pa.large_string()).fill_null("\0").to_numpy(zero_copy_only=False)
        keys += mixed(pd.util.hash_array(words, categorize=False) + np.uint64(derive(name)))[coded.indices.to_numpy()]
    return mixed(keys + pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy(np.uint64))


def _taken(cells: Cells, places: Index, row_numbers: Index) -> Cells:
    """Return a table of only these rows. They keep their first numbers, which name the rows without a group."""
    columns = (
        (own.name, own.raw.take(places).dictionary_encode() if own.declared_categorical else own.raw.take(places))
        for own in cells.columns.values()
    )
    taken = Cells(cells.origin, columns, row_numbers, cells.settings, cells.separator)
    taken.plain_header, taken.durations, taken.typed = cells.plain_header, cells.durations, cells.typed
    taken.labelled_numbers = {name: codes[places] for name, codes in cells.labelled_numbers.items()}
    return taken

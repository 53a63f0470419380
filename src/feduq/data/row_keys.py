"""A key for each labelled row that follows from its content, and so stays when rows are added, moved or dealt out."""

from hashlib import blake2b
from typing import Any

import numpy as np
import pandas as pd

from feduq.data.image_files import ImageFiles
from feduq.data.labels import Label, distinct, loosely, truth_of
from feduq.data.rows import Array, Rows, parts_of
from feduq.data.tables.column_names import key
from feduq.data.tables.parsed_column import QUANTITIES
from feduq.data.tables.table import Table, plain_labels
from feduq.seeds import derive

# The name, kind, mean and standard deviation of each input of a table, and `LABEL` if the target is a class.
Columns = tuple[tuple[str, str, float, float], ...]
LABEL = "", "label", 0.0, 0.0
_WILD = 6  # standard deviations, beyond which all values count alike
_CHUNK = 2**18  # values of an array that are hashed at a time


def row_keys(rows: Rows, columns: Columns) -> Array:
    """Return 64 bits for each row, [N], from its inputs, its class, and the number of equal rows before it.

    That number spreads equal rows over all sides. Rows that a simulation dealt out are counted in their whole set.
    A model must not tell the size of a wild value, so neither that of a column nor a quantity's target changes a key.
    """
    if rows.dealt:
        whole, places, known = rows.dealt
        if columns not in known:
            known[columns] = row_keys(whole, columns)
        return np.asarray(known[columns][places])
    inputs = np.concatenate([np.zeros(0, np.uint64), *(_of_inputs(x, columns) for x in parts_of(rows.x))])
    keys = mixed(mixed(inputs) + _of_words(*distinct(plain_labels(rows)))) if LABEL in columns else mixed(inputs)
    return mixed(keys + pd.Series(keys).groupby(keys, sort=False).cumcount().to_numpy(np.uint64))


def mixed(bits: Array) -> Array:
    """Scramble unsigned 64-bit integers one to one, as SplitMix64 does (Steele et al. 2014)."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(bits ^ (bits >> np.uint64(31)))


def _of_inputs(x: Any, columns: Columns) -> Array:
    total = np.zeros(len(x), np.uint64)
    if isinstance(x, Table):
        inputs = set(columns) - {LABEL}
        # Columns that are named by their places are a matrix, and give the keys of its array.
        matrix = {own[:2] for own in inputs} == {(str(place), "number") for place in range(len(inputs))}
        for name, kind, mean, std in inputs:
            column = x.cells.column(name, optional=True)  # the schema refuses a table that must have it
            if kind in QUANTITIES:
                values = column.values(kind, x.rows, "Correct it.")
                own = _of_numbers(np.where(abs(values - mean) > _WILD * std, np.inf, values))
            else:
                words, codes = column.words
                places, present = pd.factorize(codes[x.rows])
                own = _of_words([words[code] if code >= 0 else "" for code in present.tolist()], places)
            total += own * _factors(len(inputs))[int(name)] if matrix else mixed(own + np.uint64(derive(key(name))))
    elif isinstance(x, ImageFiles):
        total += np.frombuffer(b"".join(blake2b(file, digest_size=8).digest() for file in x.contents()), "<u8")
    elif not isinstance(x, np.ndarray):
        for start in range(0, len(x), 256):
            total[start : start + 256] = _of_inputs(x[start : start + 256].as_given(), columns)
    elif x.dtype.names:
        for name in x.dtype.names:
            total += mixed(_of_inputs(x[name], columns) + np.uint64(derive(name)))
    elif x.size:
        factors, step = _factors(x[0].size), max(1, _CHUNK // x[0].size)
        for start in range(0, len(x), step):
            total[start : start + step] = _of_numbers(x[start : start + step]).reshape(-1, len(factors)) @ factors
    return total


def _factors(count: int) -> Array:
    return np.random.PCG64(0).random_raw(count) | np.uint64(1)


def _of_numbers(values: Array) -> Array:
    """Return the bits of the values in float32, which every file format keeps. Zero and NaN have one form each."""
    with np.errstate(over="ignore"):
        single = values.astype(np.float32)
    if values.dtype.kind == "f":
        single = np.where(np.isnan(single), np.float32("nan"), single + np.float32(0))
    return single.view(np.uint32).astype(np.uint64)


def _of_words(words: list[Label], codes: Array) -> Array:
    """Hash each row's word, whatever its case. Yes and no count as 1 and 0, and a number as in `_of_numbers`."""
    values = [word if (truth := truth_of(word)) is None else truth for word in words]
    bits = _of_numbers(np.array([0 if isinstance(value, str) else value for value in values], float))
    texts = [place for place, value in enumerate(values) if isinstance(value, str)]
    bits[texts] = [derive(loosely(values[place])) for place in texts]
    return np.asarray(bits[codes])

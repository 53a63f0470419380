"""The answers as tables, and their writing as Parquet."""

from collections import Counter
from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.image_files import ImageFiles
from feduq.data.rows import Array, Rows
from feduq.data.tables.binary_files import parquet_library
from feduq.data.tables.table import Table
from feduq.errors import FeduqError
from feduq.inference.batch_prediction import predict_batches
from feduq.inference.explanations import Explainer
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.tasks.class_presentation import text_array
from feduq.thread_pool import ThreadPool, thread_count

_FEW_OUTPUTS = 16  # with more, the answers of the chunks that wait would take much memory
_DIGITS = 7
_POWERS = np.array([float(10**power) for power in range(23)])  # that a float holds exactly


def answer_tables(
    model: TrainedModel,
    source: Any,
    keep: Sequence[str],
    reading: Settings,
    stored_types: bool = False,
    explain: bool = False,
) -> Generator[pa.Table, None, None]:
    """Predict a source's rows part by part, and yield at least one table of answers, with the columns in `keep`.

    Those are numbers or text, and the answers are rounded. With `stored_types` they have the types that their file
    gives them, and the answers have all their digits.

    A light model answers several chunks of a file side by side, while this thread reads, checks and writes.
    """
    statuses, explainer = Counter[str](), Explainer(model) if explain else None
    wanted = source, reading, model.schema.encoder.columns
    light = model.sampler.is_light and model.schema.task.outputs <= _FEW_OUTPUTS and not explain
    side_by_side = light and sources.comes_in_chunks(*wanted)
    threads = ThreadPool(thread_count()) if side_by_side and thread_count() > 1 else None

    def checked() -> Iterator[tuple[Rows, int]]:
        done = 0
        for rows in sources.read_in_parts(*wanted, threads.ahead if threads else 0):
            model.check(rows)
            yield rows, done
            done += len(rows)

    def answered(rows: Rows, done: int) -> Iterator[pa.Table]:
        kept, start = _kept(rows, keep, stored_types), 0
        for part in predict_batches(model.sampler, model.calibrated, rows, {}, explain=True):
            own, answers = slice(start, start := start + len(part)), model.schema.task.columns(part)
            columns = {"row": done + np.arange(own.start, own.stop), **(answers if stored_types else _rounded(answers))}
            if explainer:
                columns["explanation"] = text_array(explainer.texts(rows.x[own], part))
            for name, values in kept.items():
                heading = _free_name(name, "input_", {*columns, *kept}) if name in columns else name
                columns[heading] = values[own]
            reasons = pa.repeat("", len(part)) if part.reasons is None else pa.array(part.reasons, pa.string())
            columns[_free_name("reason", "status_", columns)] = reasons
            yield pa.table(list(columns.values()), text_array(columns).to_pylist())

    parts = starmap(answered, checked())
    with closing(threads.map(list, parts)) if threads else nullcontext(parts) as answers:
        for table in chain.from_iterable(answers):
            statuses.update({own["values"]: own["counts"] for own in table["status"].value_counts().to_pylist()})
            yield table
    counts = (f"; {status}: {count:,}" for status, count in statuses.most_common() if status)
    log.info(f"Rows: {statuses.total():,}{''.join(counts)}.")


def _rounded(answers: dict[str, Any]) -> dict[str, Any]:
    """Return the columns with seven significant digits, which is what a network in float32 has.

    A quantity that is far larger than its `std`, such as a time stamp, keeps more. A label stays as it is.
    """
    result = dict(answers)
    for name, column in answers.items():
        if isinstance(column, np.ndarray) or (name in ("std", "lower", "upper") and not column.null_count):
            sizes = np.abs(values := np.asarray(column, float))
            if name in ("prediction", "lower", "upper"):
                sizes = np.minimum(sizes, 1000 * np.asarray(answers["std"], float))
            result[name] = _to_digits(values, sizes)
    return result


def _to_digits(values: Array, sizes: Array) -> Array:
    """Round the values at the last of the digits that numbers of those sizes keep, and to whole numbers at most."""
    with np.errstate(all="ignore"):
        places = (_DIGITS - 1 - np.floor(np.log10(sizes))).clip(min=0)
    usual = places < len(_POWERS)  # and not NaN
    scales = _POWERS[np.where(usual, places, 0).astype(np.int64)]
    result = np.where(usual, np.rint(values * scales) / scales, values)
    tiny = ~usual & (sizes > 0)
    result[tiny] = [float(f"{value:.{_DIGITS}g}") for value in values[tiny].tolist()]
    return result


def _free_name(name: str, prefix: str, taken: Container[str]) -> str:
    """Return the name with the prefix as often in front as it takes to make it a new one."""
    return _free_name(prefix + name, prefix, taken) if name in taken else name


def _kept(rows: Rows, keep: Sequence[str], stored_types: bool) -> dict[str, pa.Array]:
    """Return the input columns that are copied into the output. Image files give their names."""
    if isinstance(rows.x, Table):
        return {own.name: own.stored if stored_types else own.raw for own in map(rows.x.cells.column, keep)}
    if isinstance(rows.x, ImageFiles) and set(keep) <= {"file"}:
        return {"file": text_array(name for name, _ in rows.x.files)}
    if keep:
        raise FeduqError(f"--keep carries a table's columns through, and {rows.origin} is no table.")
    return {}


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

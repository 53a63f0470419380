"""The answers as tables, and their writing as Parquet."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.image_files import ImageFiles
from feduq.data.rows import Rows
from feduq.data.tables.binary_files import parquet_library
from feduq.data.tables.table import Table
from feduq.errors import FeduqError
from feduq.inference.batch_prediction import predict_batches
from feduq.inference.explanations import Explainer
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.tasks.class_presentation import text_array


def answer_tables(
    model: TrainedModel,
    source: Any,
    keep: Sequence[str],
    reading: Settings,
    stored_types: bool = False,
    explain: bool = False,
) -> Iterator[pa.Table]:
    """Predict a source's rows part by part, and yield at least one table of answers, with the columns in `keep`.

    Those are numbers or text, or with `stored_types` of the types that their file gives them.
    """
    done, statuses, explainer = 0, Counter[str](), Explainer(model) if explain else None
    for rows in sources.read_in_parts(source, reading, model.schema.encoder.columns):
        model.check(rows)
        kept, start = _kept(rows, keep, stored_types), 0
        for part in predict_batches(model.sampler, model.calibrated, rows, {}, explain=True):
            columns = {"row": np.arange(done, done + len(part)), **model.schema.task.columns(part)}
            if explainer:
                columns["explanation"] = text_array(explainer.texts(rows.x[start : start + len(part)], part))
            for name, values in kept.items():
                heading = _free_name(name, "input_", {*columns, *kept}) if name in columns else name
                columns[heading] = values[start : start + len(part)]
            reasons = pa.repeat("", len(part)) if part.reasons is None else pa.array(part.reasons, pa.string())
            columns[_free_name("reason", "status_", columns)] = reasons
            statuses.update(columns["status"].drop_null().to_pylist())
            yield pa.table(list(columns.values()), text_array(columns).to_pylist())
            start, done = start + len(part), done + len(part)
    log.info(f"Rows: {done:,}" + "".join(f"; {status}: {count:,}" for status, count in statuses.most_common()) + ".")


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

"""Writing predictions as CSV, one batch at a time."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, TextIO

import numpy as np

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.image_files import ImageFiles
from feduq.data.rows import Rows
from feduq.data.tables.table import Table
from feduq.errors import FeduqError
from feduq.inference.batch_prediction import predict_batches
from feduq.inference.trained_model import TrainedModel
from feduq.progress import log
from feduq.tasks.prediction import Prediction
from feduq.tasks.task import Task

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def escape_formula(value: Any) -> Any:
    """Put an apostrophe in front of text that a spreadsheet would run as a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{value}" if risky and not _NUMBER.fullmatch(value) else value


class _UnixLines:
    """A file for a CSV writer that ends its lines in \\r\\n, which it turns into \\n.

    A writer quotes only the line breaks that it uses itself, and a bare \\r in a cell would begin a new row.
    """

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, line: str) -> int:
        return self._file.write(line[:-2] + "\n")


def write_predictions(model: TrainedModel, source: Any, file: TextIO, keep: Sequence[str], reading: Settings) -> None:
    """Predict a source's rows part by part, and write a line of CSV for each, with the input columns in `keep`."""
    writer, done, headed = csv.writer(_UnixLines(file)), 0, False
    statuses: Counter[str] = Counter()
    for rows in sources.read_in_parts(source, reading, model.schema.encoder.columns):
        model.check(rows)
        kept, start = _kept(rows, keep), 0
        for part in predict_batches(model.sampler, model.calibrated, rows, {}, explain=True):
            columns = {"row": range(done, done + len(part)), **_columns(part, model.schema.task)}
            for name, values in kept.items():
                columns[f"input_{name}" if name in columns else name] = map(
                    escape_formula, values[start : start + len(part)]
                )
            reasons = [""] * len(part) if part.reasons is None else part.reasons.tolist()
            columns["status_reason" if "reason" in columns else "reason"] = map(escape_formula, reasons)
            if not headed:
                headed = bool(writer.writerow(map(escape_formula, columns)))
            writer.writerows(zip(*columns.values(), strict=True))
            statuses.update(() if part.status is None else part.status.tolist())
            start, done = start + len(part), done + len(part)
    log.info(f"Rows: {done:,}" + "".join(f"; {status}: {count:,}" for status, count in statuses.most_common()) + ".")


def _kept(rows: Rows, keep: Sequence[str]) -> dict[str, list[Any]]:
    """Return the input columns that are copied into the output. Image files give their names."""
    if isinstance(rows.x, Table):
        return {column.name: column.raw.to_pylist() for column in map(rows.x.cells.column, keep)}
    if isinstance(rows.x, ImageFiles) and set(keep) <= {"file"}:
        return {"file": [name for name, _ in rows.x.files]}
    if keep:
        raise FeduqError(f"--keep carries a table's columns through, and {rows.origin} is no table.")
    return {}


def _set_members(classes: Sequence[Any]) -> list[str]:
    """Return each label as the column `set` spells it. One that holds a bar is quoted, as a cell of CSV would be.

    Beside such a label, so is one that begins with a quote, which could pass for the start of a quoted one.
    """
    names = [str(label) for label in classes]
    if not any("|" in name for name in names):
        return names
    return ['"' + name.replace('"', '""') + '"' if "|" in name or name.startswith('"') else name for name in names]


def _columns(part: Prediction, task: Task) -> dict[str, Any]:
    """Return the output's columns for one batch of predictions, by heading."""

    def listed(values: Any) -> list[Any]:
        return [""] * len(part) if values is None else values.tolist()

    scores = {name: score.tolist() for name, score in part.scores.items()}
    classes = task.classes
    if part.probabilities is None:
        spread = {name: listed(getattr(part, name)) for name in ("std", "lower", "upper")}
        return {"prediction": listed(part.mean), "status": listed(part.status), **scores, **spread}
    names = _set_members(classes)
    sets = ("|".join(compress(names, held)) for held in listed(part.sets))
    return {
        "prediction": map(escape_formula, listed(part.labels)),
        "confidence": listed(part.probabilities[np.arange(len(part)), task.predicted_classes(part)]),
        "status": listed(part.status),
        "set": map(escape_formula, sets),
        **scores,
        **{f"p_{label}": listed(p) for label, p in zip(classes, part.probabilities.T, strict=True)},
    }

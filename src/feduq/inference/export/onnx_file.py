"""Building a model's ONNX file, checking it, and writing it."""

import json
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from feduq.atomic_write import check_free, staged
from feduq.data import sources
from feduq.data.rows import Rows
from feduq.data.tables.column_names import is_digest, key
from feduq.data.tables.table import Table
from feduq.errors import FeduqError, FeduqWarning, listing, warn
from feduq.inference.export.columns import input_columns
from feduq.inference.export.file_check import FileCheck
from feduq.inference.export.graph import Graph
from feduq.inference.export.inputs import add_inputs
from feduq.inference.export.made_up_rows import made_up_rows
from feduq.inference.export.outputs import add_outputs
from feduq.inference.trained_model import TrainedModel
from feduq.models.network import RUNNING
from feduq.progress import log

_MOST_CHECKED = 2000  # of the user's rows


def write_onnx(model: TrainedModel, path: Path, overwrite: bool, data: Any = None) -> None:
    """Write the model as one ONNX file, once that has given its answers on made-up rows and on any of `data`."""
    check_free(path, overwrite, folder=False)
    given, table = (None, None) if data is None else _read(model, data)
    graph, columns = Graph(), input_columns(model)
    with RUNNING:
        rows = add_inputs(graph, model, columns, table)
        add_outputs(model, rows)
    content = graph.to_bytes({**_metadata(model), **rows.metadata})
    check = FileCheck(content, model, columns)
    with warnings.catch_warnings(action="ignore", category=FeduqWarning):  # the rows are odd on purpose
        checked = check.compare(Rows("made-up rows", model.read(made_up_rows(model, columns), strict=False).x))
    of_data = f" and {check.compare(Rows(given.origin, given.x[:_MOST_CHECKED])):,} of yours" if given else ""
    with staged(path, overwrite, folder=False) as stage:
        stage.write_bytes(content)
    log.info(f"The file answers as predict does on {checked:,} made-up rows{of_data}.")
    if model.scores:
        warn(f"Your own scores are Python code, and are not in the file: {listing(model.scores)}.")
    if rows.advice:
        log.info(rows.advice)


def _read(model: TrainedModel, data: Any) -> tuple[Rows | None, Table | None]:
    """Return the user's rows to check the file on, and the table that names the categories with a digest.

    A table of just those columns is a list of their values, and has no rows to check on.
    """
    try:
        rows = model.read(data)
    except FeduqError:
        if hashed := [own.name for own in model.schema.features if any(map(is_digest, own.categories))]:
            with suppress(FeduqError):
                names = sources.read(data, "The input", model.reading({}), False, hashed).x
                if isinstance(names, Table) and names.cells.columns.keys() == set(map(key, hashed)):
                    return None, names
        raise
    return rows, rows.x if isinstance(rows.x, Table) else None


def _metadata(model: TrainedModel) -> dict[str, str]:
    """Return what a caller needs to know besides the names and types of the inputs and outputs."""
    dates = [feature.name for feature in model.schema.features if feature.kind == "date"]
    lists = {"classes": model.schema.classes, "dates": dates}
    lists["times"] = [feature.name for feature in model.schema.features if feature.clock]
    lists |= {f"{model.schema.task.name}_{name}": own.tolist() for name, own in model.schema.task.axes.items()}
    metadata = {"feduq": version("feduq"), "method": model.record.method}
    return metadata | {name: json.dumps(values, ensure_ascii=False) for name, values in lists.items() if values}

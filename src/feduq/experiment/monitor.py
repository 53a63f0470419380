"""One `monitor` from start to end: new rows are read part by part, summed, and compared with the model's own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.rows import Index, Rows
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import key
from feduq.data.tables.dataframes_and_arrow import from_frame
from feduq.data.tables.table import Table
from feduq.encoders.table import Feature
from feduq.errors import FeduqError, warn
from feduq.evaluation.drift_groups import Groups
from feduq.evaluation.drift_reference import Reference, reference_of
from feduq.evaluation.drift_sums import drift_sums, spellings
from feduq.evaluation.drift_tests import Shares
from feduq.evaluation.drift_verdict import LEVEL, verdict
from feduq.federation.queries import add
from feduq.inference.trained_model import TrainedModel

FORMAT = 1  # of monitor.json
_FEW_ROWS = 100


def monitor_rows(model: TrainedModel, x: Any, by: Any, reading: Settings) -> dict[str, Any]:
    """Return the content of monitor.json. `by` is a column's name, one value for each row, or None."""
    reference, columns = reference_of(model), model.schema.encoder.columns
    given = None if by is None or isinstance(by, str) else _as_column(by, reading)
    own = next((own for own in model.schema.features if isinstance(by, str) and key(own.name) == key(by)), None)
    groups, done = Groups(dates=own is not None and own.kind == "date"), 0
    spelt: dict[Feature, dict[str, str]] = {feature: {} for feature in reference.columns if feature.kind == "category"}
    for rows in sources.read_in_parts(x, reading, columns) if columns else [model.read(x)]:
        if columns:
            model.check(rows)
        if not len(rows):
            continue
        names: list[str | None] = [None]
        places = np.zeros(len(rows), np.int64)
        if by is not None:
            names, places = groups.assign(*_cells_of(by, given, rows, done))
        for name, sums in zip(names, drift_sums(model, reference, rows, places, len(names)), strict=True):
            groups.add(name, sums)
        spelt = {feature: spellings(feature, rows.x) | known for feature, known in spelt.items()}
        done += len(rows)
    if not done:
        raise FeduqError("The input has no rows to monitor.")
    if given is not None and len(given.raw) != done:
        raise FeduqError(f"by has {len(given.raw):,} values for {done:,} rows. Give one for each row.")
    result = _judge(model, _respelt(reference, spelt), groups, by, own)
    if not (result["flagged"] or result["predictions"] or result["columns"]):
        warn("Nothing could be checked, so this model can raise no alarm. " + " ".join(reference.left_out))
    elif done < _FEW_ROWS:
        warn(f"Too few rows: among {done}, only a large shift can be told from chance.")
    return result


def _judge(model: TrainedModel, reference: Reference, groups: Groups, by: Any, own: Feature | None) -> dict[str, Any]:
    """Judge all rows together, and then each group without the model's `own` column that the groups are made by."""
    classes, parts = model.schema.classes, groups.in_order()
    number = f'probability of "{classes[-1]}"' if classes else "prediction"
    whole = verdict(reference, reduce(add, (sums for _, sums in parts)), LEVEL, number)
    others = replace(reference, columns={name: parts for name, parts in reference.columns.items() if name != own})
    each = [
        {"name": name} | verdict(others, sums, LEVEL / len(parts), number) for name, sums in parts if by is not None
    ]
    return {
        "format": FORMAT,
        **whole,
        "drift": whole["drift"] or any(group["drift"] for group in each),
        "left_out": reference.left_out,
        "by": by if isinstance(by, str) else None,
        "period": groups.period,
        "groups": each,
    }


def _as_column(values: Any, reading: Settings) -> Column:
    """Return the user's value for each row as a column, so that dates and gaps are read as a table's are."""
    if np.ndim(values) != 1:
        raise FeduqError("by is the name of one column, or an array with one value for each row.")
    frame = pd.DataFrame({"by": values if isinstance(values, pd.Series) else np.asarray(values)})
    return from_frame("by", frame, replace(reading, columns=())).column("by")


def _cells_of(by: Any, given: Column | None, rows: Rows, done: int) -> tuple[Column, Index]:
    """Return the column to group by, and the places in it of these rows, which follow `done` others."""
    if given is not None:
        if done + len(rows) > len(given.raw):
            raise FeduqError(f"by has {len(given.raw):,} values, and there are more rows. Give one for each row.")
        return given, np.arange(done, done + len(rows))
    if not isinstance(rows.x, Table):
        raise FeduqError(
            f"by names a column, but {rows.origin} is no table. In Python, give by one value for each row."
        )
    return rows.x.cells.column(by), rows.x.rows


def _respelt(reference: Reference, spelt: Mapping[Feature, Mapping[str, str]]) -> Reference:
    """Return the reference with each category named as the new rows spell it."""
    columns = dict(reference.columns)
    for feature, words in spelt.items():
        if isinstance(own := columns[feature]["value"], Shares):
            columns[feature] = {"value": replace(own, names=[words.get(name, name) for name in own.names])}
    return replace(reference, columns=columns)

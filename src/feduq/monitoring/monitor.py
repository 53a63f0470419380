"""One `monitor` from start to end: new rows are read part by part, summed, and compared with the model's own."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from functools import reduce
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from feduq.config.parsers import column_and_cuts
from feduq.config.settings import Settings
from feduq.data import sources
from feduq.data.rows import Array, Index, Rows
from feduq.data.tables.cells import Column
from feduq.data.tables.column_names import key
from feduq.data.tables.dataframes_and_arrow import from_frame
from feduq.data.tables.table import Table
from feduq.encoders.feature import Feature
from feduq.errors import FeduqError, listing, warn
from feduq.federation.queries import add
from feduq.inference.trained_model import TrainedModel
from feduq.monitoring.design_effect import with_design_effects
from feduq.monitoring.groups import Groups, Sums
from feduq.monitoring.reference import RARE_AT_SITE, RARER, UNDECLARED, UNSEEN, Reference, reference_of
from feduq.monitoring.stuck_columns import Runs
from feduq.monitoring.sums import drift_sums, spellings, unlisted_values
from feduq.monitoring.two_sample_tests import Shares
from feduq.monitoring.verdict import LEVEL, verdict

FORMAT = 1  # of monitor.json
_FEW_ROWS = 100
_MOST_UNLISTED = 5  # values of a column that are named


def monitor_rows(model: TrainedModel, x: Any, by: Any, reading: Settings) -> dict[str, Any]:
    """Return the content of monitor.json. `by` is a column with any cut points, a value for each row, or None."""
    reference, columns = reference_of(model), model.schema.encoder.columns
    given = None if by is None or isinstance(by, str) else _as_column(by, reading)
    parts = (rows for rows in (sources.read_in_parts(x, reading, columns) if columns else [model.read(x)]) if len(rows))
    if (first := next(parts, None)) is None:
        raise FeduqError("The input has no rows to monitor.")
    column, cuts = _column_and_cuts(by, first) if isinstance(by, str) else ("", ())
    own = next((own for own in model.schema.features if column and key(own.name) == key(column)), None)
    groups, done = Groups(own is not None and own.kind == "date", cuts, reading.missing), 0
    spelt: dict[Feature, dict[str, str]] = {feature: {} for feature in reference.columns if feature.kind == "category"}
    unlisted = {feature: Counter[str]() for feature in spelt}
    least = model.record.config.get("min_rows", Settings().min_rows)
    runs = {(feature, part): Runs(least) for feature, own_parts in reference.columns.items() for part in own_parts}
    for rows in chain([first], parts):
        if columns:
            model.check(rows)
        names: list[str | None] = [None]
        places = np.zeros(len(rows), np.int64)
        if by is not None:
            names, places = groups.assign(*_cells_of(column, given, rows, done))
        for name, sums in zip(names, drift_sums(model, reference, rows, places, len(names), runs), strict=True):
            groups.add(name, sums)
        spelt = {feature: spellings(feature, rows.x) | known for feature, known in spelt.items()}
        unlisted = {feature: unlisted_values(feature, rows.x, counts) for feature, counts in unlisted.items()}
        done += len(rows)
    reference = with_design_effects(reference, model, rows)  # a log comes in one part
    if given is not None and len(given.raw) != done:
        raise FeduqError(f"by has {len(given.raw):,} values for {done:,} rows. Give one for each row.")
    result = _heading(model, x) | _judge(model, _respelt(reference, spelt), groups, runs, by, own)
    result["by"] = column or None
    _name_unlisted(result, unlisted, least)
    if not (result["flagged"] or result["predictions"] or result["columns"]):
        warn("Nothing could be checked, so this model can raise no alarm. " + " ".join(reference.left_out))
    elif done < _FEW_ROWS:
        warn(f"Too few rows: among {done}, only a large shift can be told from chance.")
    return result


def _heading(model: TrainedModel, x: Any) -> dict[str, Any]:
    """Return the entries that say what was compared with what, and when."""
    return {
        "format": FORMAT,
        "target": model.record.target,
        "data": Path(x).absolute().name if isinstance(x, str | PathLike) else None,
        "date": date.today().isoformat(),
        "reference": "site" if model.record.site_columns else "training",
    }


def _column_and_cuts(by: str, rows: Rows) -> tuple[str, tuple[float, ...]]:
    """Split `by` into a column's name and its cut points, unless all of it is the name of a column."""
    if isinstance(rows.x, Table) and key(by) in rows.x.cells.columns:
        return by, ()
    column, cuts = column_and_cuts(by)
    if list(cuts) != sorted(set(cuts)):
        raise FeduqError(f'The cut points in "{by}" must rise, as in AGE:65:80.')
    return column.strip(), cuts


def _name_unlisted(result: dict[str, Any], unlisted: Mapping[Feature, Counter[str]], min_rows: int) -> None:
    """Add to each categorical column's check the common values that the model does not list."""
    counts = {feature.name: own for feature, own in unlisted.items()}
    for check in result["columns"]:
        if check["name"] in counts:
            common = counts[check["name"]].most_common(_MOST_UNLISTED)
            check["unlisted"] = [value for value, count in common if count >= min_rows]
            before, after = check["reference"].get("shares", {}), check["new"]["shares"]
            grown = any(after.get(name, 0) > before.get(name, 0) for name in (UNSEEN, UNDECLARED, RARER, RARE_AT_SITE))
            if check["drift"] and grown and check["unlisted"]:
                check["change"] += f"; values that the model does not list: {listing(check['unlisted'])}"


def _judge(
    model: TrainedModel,
    reference: Reference,
    groups: Groups,
    runs: Mapping[tuple[Feature, str], Runs],
    by: Any,
    own: Feature | None,
) -> dict[str, Any]:
    """Judge all rows together, and then each group without the model's `own` column that the groups are made by."""
    number, least = model.schema.task.monitored_name, model.record.config.get("min_rows", Settings().min_rows)
    tests = {"flagged": reference.flagged, "predictions": reference.predictions} | reference.columns

    def is_enough(key: Any, sums: Array) -> bool:
        return key == "rows" or tests[key[0]][key[1]].count(sums) >= least

    def those(sums: Sums, enough: bool) -> Sums:
        return {key: own for key, own in sums.items() if is_enough(key, own) == enough}

    # No figure stands for few rows, and neither does the difference between the total and the groups.
    few = reduce(add, (those(sums, False) for _, sums in groups.in_order()))
    parts = [(name, those(sums, True)) for name, sums in groups.in_order()]
    whole = verdict(reference, reduce(add, (sums for _, sums in parts), those(few, True)), LEVEL, number, runs)
    others = replace(reference, columns={name: parts for name, parts in reference.columns.items() if name != own})
    each = [
        {"name": name} | verdict(others, sums, LEVEL / len(parts), number, {}) for name, sums in parts if by is not None
    ]
    return {
        **whole,
        "drift": whole["drift"] or any(group["drift"] for group in each),
        "left_out": reference.left_out,
        "period": groups.period,
        "groups": each,
    }


def _as_column(values: Any, reading: Settings) -> Column:
    """Return the user's value for each row as a column, so that dates and gaps are read as a table's are."""
    if np.ndim(values) != 1:
        raise FeduqError("by is the name of one column, or an array with one value for each row.")
    frame = pd.DataFrame({"by": values if isinstance(values, pd.Series) else np.asarray(values)})
    return from_frame("by", frame, replace(reading, columns=())).column("by")


def _cells_of(by: str, given: Column | None, rows: Rows, done: int) -> tuple[Column, Index]:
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

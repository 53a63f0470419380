"""Resolving the settings for decisions against the data: the subgroups, and the class that is to be found."""

from collections.abc import Sequence

from feduq.calibration.promises import Promises
from feduq.calibration.subgroups import Subgrouping
from feduq.config.parsers import column_and_cuts
from feduq.config.settings import Settings
from feduq.data.labels import Label, places
from feduq.data.tables.column_names import category, key
from feduq.errors import FeduqError
from feduq.federation.protocol import Workers
from feduq.schema.schema import Schema
from feduq.statistics.counts import SubgroupValues

_MOST_SUBGROUPS = 200


def infer_promises(
    workers: Workers, settings: Settings, schema: Schema, class_counts: Sequence[int], positive: Label | None = None
) -> Promises:
    """Return what calibration is to promise, and refuse what the task or the input rules out.

    `positive` names the class that `sensitivity` is about, in place of the rarer.
    """
    classes, task = schema.classes, schema.task
    if asked := [
        name for name in ("max_error", "sensitivity") if getattr(settings, name) and name not in task.decisions
    ]:
        raise FeduqError(f"{asked[0]} needs classes, but the target is a quantity.")
    if settings.sensitivity and len(classes) != 2:
        raise FeduqError(f"sensitivity needs two classes, but there are {len(classes):,}. Name some with positive.")
    # Of two classes with as many rows, the second is taken.
    rarer = int(len(class_counts) != 2 or class_counts[1] <= class_counts[0])
    rarer = rarer if positive is None or (named := places([positive], classes)[0]) < 0 else named
    return Promises(
        settings.coverage,
        settings.coverage_by == "class" and task.conformal_groups > 1,
        settings.false_alarms,
        _subgroups(workers, settings, schema),
        settings.max_error,
        settings.sensitivity,
        1 if settings.positive else rarer,
    )


def _subgroups(workers: Workers, settings: Settings, schema: Schema) -> tuple[Subgrouping, ...]:
    """Return the subgroups of each column in `subgroups`. Those without cut points are the values that workers tell."""
    entries = [(column.strip(), cuts) for column, cuts in map(column_and_cuts, settings.subgroups)]
    if not entries:
        return ()
    if not schema.encoder.reads_table:
        raise FeduqError(f"subgroups names columns of a table, but the data holds {schema.encoder}.")
    keys = [key(column) for column, _ in entries]
    if key(settings.target or "") in keys:
        raise FeduqError("subgroups names the target, which a new row lacks. Coverage is promised by class anyway.")
    if len(set(keys)) < len(keys):
        raise FeduqError("subgroups names a column twice. Give all its cut points at once, as in AGE:65:80.")
    by_value = tuple(column for column, cuts in entries if not cuts)
    told = workers.by_worker(SubgroupValues(by_value, settings.min_rows)).values() if by_value else ()
    names, result = {key(feature.name): feature.name for feature in schema.features}, []
    for column, cuts in entries:
        spellings = sorted({value for own in told for value in own.get(column, ())}, reverse=True)
        values = sorted(
            {category(value): value for value in spellings}.values(),
            key=lambda value: value.zfill(20) if value.isdecimal() else value,
        )
        result.append(Subgrouping(names.get(key(column), column), cuts, tuple(values)))
    if (count := sum(len(own.names) - 2 for own in result)) > _MOST_SUBGROUPS:
        raise FeduqError(f"subgroups makes {count:,} subgroups, and the limit is {_MOST_SUBGROUPS}.")
    return tuple(result)
